"""Caches, speculation, retraction and conversion, in every combination, change no bit."""

import asyncio
import gc
import itertools

import pytest

from pdmesh.engine.scheduler.scheduler import Scheduler
from pdmesh.engine.scheduler.sequence import Sequence
from tests.support import tiny
from tests.support.in_process import until
from tests.support.needs import quick

COUNT = 24
TEXT = tiny.prompt_of(64)
# Around the ends of pages of 8, 12 and 24 tokens. The last shares three quarters of two chunks.
PROMPTS = [*(TEXT[:n] for n in (1, 23, 24, 25, 47, 48, 49)), TEXT[:48] + tiny.prompt_of(16)]
SEEDED = {"temperature": 0.4, "top_p": 0.95, "seed": 11}
PENALISED = SEEDED | {"frequency_penalty": 0.01, "repetition_penalty": 1.01, "logprobs": 0}
PLAIN = {"prefix_cache": False}
GEOMETRIES = {
    "same": ({"page_size": 8}, {"page_size": 8}),
    "heterogeneous": (
        {"page_size": 8, "kv_layout": "hnd"},
        {"page_size": 12, "kv_layout": "vectorized_5d"},
    ),
}
EXPECTED = {}


def cases():
    kinds = ["dense", "window", "hybrid", "latent"]
    algorithms = ["none", "ngram", "nextn"]
    for case in itertools.product(kinds, ["cache", ""], algorithms, ["retract", ""], GEOMETRIES):
        kind, cache, algorithm, retract, geometry = case
        is_hardest = cache and retract and algorithm != "none" and geometry == "heterogeneous"
        if (kind, algorithm) != ("dense", "nextn"):
            marks = () if is_hardest else pytest.mark.slow
            yield pytest.param(*case, marks=marks, id="-".join(filter(None, case)))


async def conversation(mesh):
    """Cold, then cached and sampled, then scored, then as next turns that quote the first.

    Last come two answers that each need the whole of a small pool.
    """
    first = await mesh.answers(PROMPTS, COUNT)
    sampled = await mesh.answers(PROMPTS, COUNT, SEEDED)
    sampled += await mesh.answers(PROMPTS[-2:], COUNT, {"score_prompt": True})
    pairs = zip(PROMPTS[1::2], first[1::2], strict=True)
    turns = [prompt + [token.id for token in answer] + prompt[-3:] for prompt, answer in pairs]
    later = await mesh.answers(turns, COUNT)
    return first, sampled, later, await mesh.answers([TEXT[5:8], TEXT[9:12]], 125, PENALISED)


async def expected(pair, predictable, kind):
    if kind not in EXPECTED:
        async with pair(predictable[kind], None, PLAIN) as aggregated:
            EXPECTED[kind] = await conversation(aggregated)
        assert EXPECTED[kind][0] != EXPECTED[kind][1][:-2]
        assert len(EXPECTED[kind][1][-1][0].prompt) == len(PROMPTS[-1]) - 1
    return EXPECTED[kind]


def settings(kind, cache, algorithm, retract):
    both = {"prefix_cache": bool(cache), "chunked_prefill_size": 32}
    both |= {"mamba_track_interval": 24} if kind == "hybrid" else {}
    return both, both | {
        "speculative_algorithm": algorithm,
        "max_total_tokens": 132 if retract else 4096,
    }


def check_counts(status, algorithm, retract):
    assert bool(status.requests_retracted) == bool(retract)
    assert (0 < status.guesses_accepted < status.guesses_checked) == (algorithm != "none")


@pytest.mark.parametrize(("kind", "cache", "algorithm", "retract", "geometry"), list(cases()))
async def test_a_mesh_gives_the_same_bits_as_a_plain_aggregated_worker(
    pair, predictable, kind, cache, algorithm, retract, geometry
):
    sides = map(dict.__or__, settings(kind, cache, algorithm, retract), GEOMETRIES[geometry])
    async with pair(predictable[kind], *sides) as mesh:
        assert await conversation(mesh) == await expected(pair, predictable, kind)
        await mesh.at_baseline()
        check_counts(mesh.status, algorithm, retract)
        assert mesh.status.prompt_tokens_computed == 0
        assert bool(mesh.prefill.status.load().prompt_tokens_cached) == bool(cache)
        assert bool(mesh.status.pages_cached) == bool(cache)


@pytest.mark.parametrize(
    ("kind", "algorithm"), [("dense", "ngram"), *itertools.product(["window", "hybrid"], ["nextn"])]
)
async def test_an_aggregated_worker_with_everything_on_gives_the_same_bits(
    pair, predictable, kind, algorithm
):
    decode = settings(kind, True, algorithm, True)[1] | {"page_size": 4}
    async with pair(predictable[kind], None, decode) as mesh:
        assert await conversation(mesh) == await expected(pair, predictable, kind)
        await mesh.at_baseline()
        check_counts(mesh.status, algorithm, True)
        assert mesh.status.prompt_tokens_cached


@pytest.mark.parametrize("kind", quick(["dense", "window", "hybrid", "latent"], "hybrid"))
async def test_overlap_scheduling_gives_the_same_bits(pair, predictable, monkeypatch, kind):
    queued = []
    queue = Scheduler.queue_overlapped
    monkeypatch.setattr(Scheduler, "queue_overlapped", lambda *own: queued.append(1) or queue(*own))
    prefill, decode = settings(kind, True, "none", True)
    prefill = prefill | {"page_size": 8}
    decode = decode | {"page_size": 4}
    decode["overlap_scheduling"] = True
    plain = await expected(pair, predictable, kind)
    assert not queued
    async with pair(predictable[kind], prefill, decode) as mesh:
        assert await conversation(mesh) == plain
        assert len(queued) > COUNT
        check_counts(mesh.status, "none", True)
        answer = [token.id for token in plain[0][1]]
        for stop in set(answer[:8]):
            (cut,) = await mesh.answers([PROMPTS[1]], COUNT, stop_token_ids=[stop])
            assert cut == plain[0][1][: answer.index(stop) + 1]
        await mesh.at_baseline()


async def test_seven_pages_serve_prompts_of_four_and_three_with_speculation(pair, predictable):
    prompts = [TEXT, tiny.prompt_of(48)]
    decode = {"max_total_tokens": 7 * 16}
    async with (
        pair(predictable["hybrid"], None, PLAIN) as aggregated,
        pair(predictable["hybrid"], {}, decode | {"speculative_algorithm": "nextn"}) as mesh,
    ):
        assert await mesh.answers(prompts, 48) == await aggregated.answers(prompts, 48)
        await mesh.at_baseline()


async def test_an_answer_that_outgrows_the_prefill_worker_resumes_on_decode(pair, predictable):
    prompts = [tiny.prompt_of(10, seed) for seed in range(2)]
    async with (
        pair(predictable["dense"], None, PLAIN) as aggregated,
        pair(predictable["dense"], {"context_length": 16}, {"max_total_tokens": 256}) as mesh,
    ):
        assert await mesh.answers(prompts, 200) == await aggregated.answers(prompts, 200)
        assert mesh.status.requests_retracted == mesh.status.fallbacks["local_prefill"] > 0


async def test_abandoning_retracted_requests_leaves_nothing_behind(pair, predictable):
    decode = {"max_total_tokens": 128, "speculative_algorithm": "nextn"}
    async with pair(predictable["hybrid"], {}, decode) as mesh:
        for turn in range(4):
            before = mesh.status.requests_retracted
            asking = asyncio.ensure_future(mesh.answers([[turn + 3], [turn + 9]], 126))
            await until(lambda before=before: mesh.status.requests_retracted > before)
            asking.cancel()
            await mesh.at_baseline()
        gc.collect()
        assert sum(type(x) is Sequence for x in gc.get_objects()) <= 4  # The two loops' last steps.
