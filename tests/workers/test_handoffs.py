"""What crosses in a handoff, and what doesn't have to."""

import asyncio

import pytest

from pdmesh.engine.scheduler import costs
from pdmesh.engine.scheduler.speculation import Speculator
from pdmesh.errors import Code, RequestError
from pdmesh.kv_transfer.transport.base import Link
from tests.support import families, tiny
from tests.support.in_process import until

PROMPT = tiny.prompt_of(100)
AUTO = {"local_prefill": "LOCAL_PREFILL_AUTO"}


def ids(tokens):
    return [token.id for token in tokens]


@pytest.fixture
def dropped(monkeypatch):
    """Reads into the regions in this set report success, and bring nothing."""
    regions = set()
    read = Link.read
    monkeypatch.setattr(
        Link,
        "read",
        lambda link, plan: read(link, [r for r in plan if r.local_region not in regions]),
    )
    return regions


@pytest.mark.parametrize(("name", "num_groups"), [("qwen3_5", 5), ("mimo", 2), ("deepseek", 1)])
async def test_dropping_any_one_cache_group_changes_the_tokens(
    pair, checkpoint, dropped, name, num_groups
):
    reference = tiny.Reference(checkpoint(name))
    async with pair(checkpoint(name), {}, {}) as mesh:
        assert len(mesh.decode.info.geometries[0].groups) == num_groups
        for group in [*range(num_groups), None]:
            dropped.clear()
            dropped.add(group)
            prompts = [tiny.prompt_of(40, f"{group} {seed}") for seed in range(3)]
            found = list(map(ids, await mesh.answers(prompts, 8)))
            assert (found == [reference.greedy(prompt, 8) for prompt in prompts]) == (group is None)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "mimo", "deepseek"])
async def test_an_mtp_head_on_decode_alone_gets_its_cache_from_prefill(
    pair, checkpoint, dropped, monkeypatch, name
):
    drafts = []
    learn = Speculator.learn
    monkeypatch.setattr(Speculator, "learn", lambda *own: drafts.append(own[-1]) or learn(*own))
    decode = {"speculative_algorithm": "nextn", "speculative_num_draft_tokens": 3}
    async with pair(checkpoint(name), {"chunked_prefill_size": 30}, decode) as mesh:
        for crosses in (True, False):
            drafts.clear()
            prompt = tiny.prompt_of(70, crosses)
            (answer,) = await mesh.answers([prompt], 6)
            right = families.reference_drafts(checkpoint(name), name, prompt + ids(answer[:2]), 2)
            assert (drafts[0] == right) == crosses
            dropped.add(len(mesh.decode.info.geometries[0].groups) - 1)


async def test_an_mtp_heads_right_drafts_are_accepted_up_to_a_stop_token(pair, predictable):
    expected = tiny.Reference(predictable["hybrid"]).greedy(PROMPT, 60)
    async with pair(predictable["hybrid"], {}, {"speculative_algorithm": "nextn"}) as mesh:
        assert ids((await mesh.answers([PROMPT], 60))[0]) == expected
        assert mesh.status.guesses_accepted > 20
        for stop in expected[:8]:
            (answer,) = await mesh.answers([PROMPT], 60, stop_token_ids=[stop])
            assert ids(answer) == expected[: expected.index(stop) + 1]


async def test_only_the_live_window_travels_and_stays(pair, checkpoint):
    async with pair(checkpoint("mimo"), {}, {"prefix_cache": False}) as mesh:
        async for _ in mesh.call(tiny.prompt_of(1000), 80):
            assert mesh.status.pools[1].in_use <= 3
        geometry = mesh.decode.scheduler.geometry
        full, window = map(geometry.pool_page_bytes, geometry.pools)
        assert mesh.status.kv_bytes_received == 63 * full + 2 * window


@pytest.mark.parametrize("forgets", [None, "prefill", "decode"])
async def test_each_side_skips_its_own_cached_prefix_whatever_the_other_has_cached(
    pair, model, reference, forgets
):
    prefill = {"page_size": 32, "chunked_prefill_size": 64}
    async with pair(model, prefill, {"page_size": 24, "kv_checksum": True}) as mesh:
        await mesh.replies(PROMPT, 2)
        if forgets:
            await getattr(mesh, forgets).flush_cache()
        before = mesh.status.kv_bytes_received
        longer = PROMPT + tiny.prompt_of(28)
        replies = await mesh.replies(longer, 6)
        assert [reply.token.id for reply in replies] == reference.greedy(longer, 6)
        cached = 0 if forgets == "prefill" else 96
        pages = 6 if forgets == "decode" else 2
        assert replies[-1].cached_tokens == cached
        assert mesh.prefill.status.load().prompt_tokens_computed == 100 + 128 - cached
        assert mesh.status.kv_bytes_received - before == pages * before // 5


@pytest.mark.parametrize("kind", ["dense", "window", "hybrid"])
async def test_with_local_prefill_auto_a_next_turn_is_computed_from_the_earlier_answer(
    pair, predictable, kind
):
    decode = {"mamba_track_interval": 32} if kind == "hybrid" else {}
    async with pair(predictable[kind], {}, decode | {"speculative_algorithm": "ngram"}) as mesh:
        (answer,) = await mesh.answers([PROMPT], 70, **AUTO)
        assert mesh.status.prompt_tokens_computed == 0
        turn = PROMPT + ids(answer) + [5, 6, 7]
        replies = await mesh.replies(turn, 5, **AUTO)
        assert (replies[-1].cached_tokens, mesh.status.prompt_tokens_computed) == (160, 13)
        assert [[r.token for r in replies]] == await mesh.answers([turn], 5, cache_salt="cold")
        assert not mesh.status.fallbacks


@pytest.mark.parametrize(
    ("itl_ms", "is_streaming", "length", "backlog", "is_local"),
    [
        (100, False, 99, 0, False),
        (100, False, 99, 50, False),
        (100, False, 99, 500, True),
        (1e6, True, 99, 500, True),
        (0.001, True, 99, 500, False),
        (100, False, 20, 0, True),
        (1e6, True, 20, 0, False),
    ],
)
async def test_with_local_prefill_auto_decode_takes_a_prompt_that_it_would_finish_sooner(
    pair, model, itl_ms, is_streaming, length, backlog, is_local
):
    async with pair(model, {}, {"target_gap_ms": itl_ms}) as mesh:
        stream = mesh.call([5], 4000 if is_streaming else 3)
        for _ in range(3):
            await stream.read()
        choice = {"uncached_tokens": length, "backlog_tokens": backlog}
        await mesh.replies(tiny.prompt_of(length), 2, choice=choice, **AUTO)
        assert mesh.status.prompt_tokens_computed == length * is_local
        stream.cancel()


async def test_with_local_prefill_auto_a_burst_is_shared_between_the_two_sides(pair, model):
    async with pair(model, {}, {"target_gap_ms": 1e6, "chunked_prefill_size": 16}) as mesh:
        choices = [{"uncached_tokens": 800, "backlog_tokens": 800 * i} for i in range(6)]
        await asyncio.gather(
            *(
                mesh.replies(tiny.prompt_of(800, i), 1, choice=choice, **AUTO)
                for i, choice in enumerate(choices)
            )
        )
        assert 0 < mesh.status.prompt_tokens_computed <= 3 * 800


@pytest.mark.parametrize(("itl_ms", "steps", "timed_steps"), [(0.001, 53, 60), (1e6, 2, 1)])
@pytest.mark.parametrize("cause", ["auto", "fallback", "aggregated"])
async def test_any_local_prompt_is_sliced_to_keep_the_target_itl(
    pair, model, monkeypatch, cause, itl_ms, steps, timed_steps
):
    def refuse(sequence):
        raise RequestError(Code.OVERLOADED, "full")

    monkeypatch.setattr(costs, "LEAST_PROMPT_SHARE", 0)  # It would make slices depend on timing.
    prefill = None if cause == "aggregated" else {}
    async with pair(model, prefill, {"target_gap_ms": itl_ms}) as mesh:
        slices = []
        finish = mesh.decode.scheduler.finish
        monkeypatch.setattr(
            mesh.decode.scheduler,
            "finish",
            lambda step, ids: slices.append(step.span.is_prompt) or finish(step, ids),
        )
        streaming = asyncio.ensure_future(mesh.replies([5], 4000))
        await until(lambda: mesh.decode.replica.is_decoding)
        slices.clear()
        if cause == "fallback":
            monkeypatch.setattr(mesh.prefill.scheduler, "submit", refuse)
        options = AUTO if cause == "auto" else {"local_prefill": "LOCAL_PREFILL_FALLBACK"}
        await mesh.replies(tiny.prompt_of(60), 1, choice={"uncached_tokens": 99}, **options)
        streaming.cancel()
        # A worker that has timed no prompt starts with 8 tokens, whose cost sizes the other slices.
        assert sum(slices) == (timed_steps if cause == "aggregated" else steps)


async def test_a_handoffs_second_token_shares_its_step_with_no_paced_prompt(
    pair, model, monkeypatch
):
    async with pair(model, {}, {"target_gap_ms": 0.001}) as mesh:
        scheduler = mesh.decode.scheduler
        steps = []
        schedule = scheduler.schedule

        def recorded(*arguments):
            steps.append(schedule(*arguments))
            return steps[-1]

        monkeypatch.setattr(scheduler, "schedule", recorded)
        streaming = mesh.call([5], 4000)
        await streaming.read()
        paced = mesh.call(tiny.prompt_of(2000), 1, choice={"uncached_tokens": 10**9}, **AUTO)
        monkeypatch.setattr(type(mesh.decode.replica), "spare_share", 1.0)
        await until(lambda: scheduler.prompt_tokens_pending)
        await mesh.replies(PROMPT, 3)
        paced.cancel(), streaming.cancel()
        own = [
            s
            for s in steps
            if any(w.sequence.tokens[:100] == PROMPT for w in s.scheduled_sequences)
        ]
        assert [any(w.span.is_prompt for w in s.scheduled_sequences) for s in own] == [False, True]


async def test_an_answer_of_one_token_moves_no_whole_page(pair, model, reference):
    prompt = tiny.prompt_of(640)
    async with pair(model, {"chunked_prefill_size": 16}, {"page_size": 16}) as mesh:
        ((token,),) = await mesh.answers([prompt], 1)
        assert [token.id] == reference.greedy(prompt, 1)
        await mesh.at_baseline()
        assert (mesh.status.kv_bytes_received, mesh.status.pages_cached) == (0, 0)


async def test_a_requests_priority_and_tenant_reach_both_schedulers(pair, model, monkeypatch):
    async with pair(model, {}, {}) as mesh:
        seen = []
        for worker in (mesh.prefill, mesh.decode):
            submit = worker.scheduler.submit
            monkeypatch.setattr(
                worker.scheduler, "submit", lambda s, submit=submit: seen.append(s) or submit(s)
            )
        await mesh.replies(PROMPT, 2, priority=-3, tenant="key-1")
        assert [(each.priority, each.tenant) for each in seen] == [(-3, "key-1")] * 2
