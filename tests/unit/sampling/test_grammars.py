"""Grammars run in helper processes, where a crash or a great cost harms only its own answer."""

import asyncio
import json
import os
import signal
from contextlib import ExitStack, closing

import psutil
import pytest

from pdmesh.errors import Code, RequestError
from pdmesh.sampling import grammar_process, grammars
from pdmesh.sampling.grammars import GrammarPolicy, Grammars
from pdmesh.sampling.masks import unpack_mask
from tests.support import tiny
from tests.support.costly_grammars import nested_repeat_schema, ref_chain_schema
from tests.support.processes import has_ended

LETTERS = "start: /[xy]{1,400}/"
POLICY = GrammarPolicy(max_compile_cpu_s=0.2, keep_unused_s=600, is_background=False)


def grammar_of(schema):
    return f"start: %json {json.dumps(schema)}"


@pytest.fixture(scope="module")
def running(model):
    others = set(psutil.Process().children())
    with closing(Grammars(model, tiny.VOCAB_SIZE, POLICY)) as pool:
        pool.processes = lambda: [
            process
            for server in set(psutil.Process().children()) - others
            for process in (server, *server.children())
            if not has_ended(process)
        ]
        yield pool


@pytest.fixture
async def pool(running, monkeypatch):
    """The tests share a fork server, and each leaves no helper."""
    yield running
    monkeypatch.setattr(grammars, "MAX_UNUSED_BYTES", -1)
    await running.prepare(LETTERS)
    await await_helpers(running, 0)


@pytest.fixture(scope="module")
def ids(reference):
    return lambda text: [reference.tokenizer.encode(letter)[0] for letter in text]


async def await_helpers(pool, count):
    while len(helpers := pool.processes()[1:]) != count:
        await asyncio.sleep(0.005)
    return helpers


def allowed(mask):
    return set(unpack_mask(mask, tiny.VOCAB_SIZE).nonzero()[0].tolist())


@pytest.mark.parametrize(
    ("grammar", "reason"),
    [
        (grammar_of(ref_chain_schema(6000)), "it nests too deeply for a stack of 8 MiB"),
        (grammar_of(nested_repeat_schema()), "it needs more than 0.2 s of CPU time"),
        ("start: nothing", "unknown name"),
    ],
    ids=["stack", "time", "syntax"],
)
async def test_a_refused_grammar_names_the_cause_and_leaves_no_process(pool, grammar, reason):
    with pytest.raises(RequestError, match=reason) as refusal:
        await pool.prepare(grammar)
    assert (refusal.value.code, refusal.value.field) == (Code.INVALID, "grammar")
    await await_helpers(pool, 0)


async def test_masks_end_at_a_forbidden_draft_token_and_drafts_leave_no_trace(pool, ids):
    with pool.constrain('start: /[xy]/ ("q" /[jk]/ | "z")') as constraint:
        masks = await constraint.masks(ids("x"), draft_tokens=ids("qzj"))
        assert list(map(allowed, masks)) == [set(ids("qz")), set(ids("jk"))]
        (mask,) = await constraint.masks(ids("xz"))
        assert allowed(mask) == {tiny.EOS}


async def test_an_answer_that_breaks_a_grammar_fails_no_other_answer(pool, ids):
    with pool.constrain(LETTERS) as broken, pool.constrain(LETTERS) as sound:
        error, (mask,) = await asyncio.gather(
            broken.masks(ids("q")), sound.masks(ids("x")), return_exceptions=True
        )
    assert error.code is Code.INVALID
    assert allowed(mask) == {tiny.EOS, *ids("xy")}


async def test_a_crash_in_a_mask_fails_no_other_answer_of_that_grammar(pool, ids):
    with pool.constrain(LETTERS) as first, pool.constrain(LETTERS) as second:
        await first.masks([])
        (helper,) = await await_helpers(pool, 1)
        helper.send_signal(signal.SIGSEGV)
        error, (mask,) = await asyncio.gather(
            first.masks(ids("x")), second.masks(ids("y")), return_exceptions=True
        )
    assert error.code is Code.INVALID
    assert allowed(mask) == {tiny.EOS, *ids("xy")}


async def test_an_answer_goes_on_after_its_helper_or_the_fork_server_is_killed(pool, ids):
    with pool.constrain(LETTERS) as constraint:
        expected = await constraint.masks(ids("x" * 300))
        for first_victim in (1, 0):
            for process in pool.processes()[first_victim:]:
                process.kill()
            assert await constraint.masks(ids("x" * 301)) == expected


async def test_costly_grammars_wait_at_the_lowest_priority_while_an_ordinary_one_passes(
    pool, monkeypatch
):
    monkeypatch.setattr(grammar_process, "MAX_PAUSED", 1)
    monkeypatch.setattr(pool._server, "_turns", asyncio.Semaphore(0))
    costly = [
        asyncio.create_task(pool.prepare(grammar_of(nested_repeat_schema(count))))
        for count in (9000, 9001)
    ]
    (refused,), (waiting,) = await asyncio.wait(costly, return_when=asyncio.FIRST_COMPLETED)
    assert refused.exception().code is Code.OVERLOADED
    (paused,) = await await_helpers(pool, 1)
    await pool.prepare(LETTERS)
    assert not waiting.done()
    assert os.sched_getscheduler(paused.pid) == os.SCHED_IDLE
    waiting.cancel()
    assert paused not in await await_helpers(pool, 1)


async def test_helpers_are_bounded_in_bytes_even_while_they_are_in_use(pool, ids, monkeypatch):
    monkeypatch.setattr(grammars, "MAX_BYTES", 0)
    with ExitStack() as stack:
        for count in range(3, 6):
            constraint = stack.enter_context(pool.constrain(f"start: /[xy]{{{count}}}/"))
            for answer in ("", "x"):
                (mask,) = await constraint.masks(ids(answer))
                assert allowed(mask) == set(ids("xy"))
        await await_helpers(pool, 0)
