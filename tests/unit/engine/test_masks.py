"""An engine core has masks computed beside its steps, so a slow one delays only its own answer."""

import asyncio
import contextlib
from types import SimpleNamespace

import psutil
import pytest

from pdmesh.engine.core import EngineCore
from pdmesh.engine.loop import run_step_loop
from pdmesh.engine.scheduler.sequence import Sequence
from pdmesh.engine.scheduler.speculation import Speculator
from pdmesh.engine.scheduler.steps import SequenceOutput
from pdmesh.errors import RequestError
from pdmesh.sampling import grammar_process, masks
from pdmesh.sampling.grammars import GrammarPolicy, Grammars
from pdmesh.sampling.params import SamplingParams
from pdmesh.v1.sampling_pb2 import Token
from tests.support import tiny
from tests.support.costly_grammars import GRAMMAR_HELPER
from tests.support.scheduling import scheduler_with

CYCLE = "start: /(xyz){30}q(xyz){30}/"


def lowest_allowed(mask):
    bits = int.from_bytes(mask, "little")
    return (bits & -bits).bit_length() - 1


@pytest.fixture(scope="module")
def grammars(model):
    with contextlib.closing(Grammars(model, tiny.VOCAB_SIZE, GrammarPolicy(10, 0, False))) as pool:
        yield pool


@pytest.fixture
async def engine(grammars):
    """Its model draws the lowest token that is allowed, and it records who is in each step."""
    core = EngineCore(scheduler_with(pool_pages=(200,)), queue_timeout_s=60)
    batches = []

    def output_of(scheduled):
        token_ids = []
        for mask, draft in zip(scheduled.masks, [*scheduled.draft_tokens, None], strict=False):
            token_ids.append(lowest_allowed(mask))
            if token_ids[-1] != draft:
                break
        return SequenceOutput([Token(id=id_) for id_ in token_ids or [7]])

    async def run_steps(steps):
        (step,) = steps
        await asyncio.sleep(0)
        batches.append({scheduled.sequence for scheduled in step.scheduled_sequences})
        return [list(map(output_of, step.scheduled_sequences))]

    @contextlib.asynccontextmanager
    async def admit(num_tokens, grammar=""):
        sequence = Sequence([5], SamplingParams(grammar=grammar, answer_start=1), num_tokens)
        with grammars.constrain(grammar) if grammar else contextlib.nullcontext() as constraint:
            async with core.admit(sequence, constraint) as handle:
                yield handle

    loop = asyncio.create_task(run_step_loop([core], run_steps))
    yield SimpleNamespace(core=core, batches=batches, admit=admit)
    loop.cancel()


async def answer_of(handle):
    while not (await handle.progress()).finish_reason:
        pass
    return handle.sequence.tokens[1:]


async def test_an_answer_with_an_ordinary_grammar_takes_part_in_every_step(engine, monkeypatch):
    # With these, no load on the machine can make a mask late.
    monkeypatch.setattr(masks, "MIN_WAIT_S", 60)
    monkeypatch.setattr(grammar_process, "MAX_CREDIT_S", 60)
    async with engine.admit(20, CYCLE) as constrained, engine.admit(40) as free:
        await answer_of(free)
    assert all(constrained.sequence in batch for batch in engine.batches[:20])


async def test_other_answers_go_on_while_one_waits_for_its_mask(engine):
    async with engine.admit(20, CYCLE) as constrained:
        helpers = psutil.Process().children(recursive=True)
        helpers = [each for each in helpers if GRAMMAR_HELPER in each.cmdline()]
        for helper in helpers:
            helper.suspend()
        try:
            async with engine.admit(40) as free:
                assert await answer_of(free) == [7] * 40
            assert constrained.sequence.awaits_mask
        finally:
            for helper in helpers:
                helper.resume()
        assert len(await answer_of(constrained)) == 20


async def test_speculation_leaves_a_constrained_answer_as_it_was(engine):
    answers = []
    for engine.core.speculator in (None, Speculator(has_mtp_head=False, max_draft_tokens=4)):
        async with engine.admit(120, CYCLE) as handle:
            answers.append(await answer_of(handle))
    assert answers[0] == answers[1]
    assert engine.core.counters.draft_tokens_accepted > 0


async def test_a_grammar_that_fails_mid_answer_ends_its_request_and_frees_its_pages(engine):
    with pytest.raises(RequestError, match="grammar: parser stopped"):
        async with engine.admit(9, 'start: "x"') as handle:  # It has no stop token.
            await answer_of(handle)
    assert engine.core.scheduler.allocators[0].in_use == 0
