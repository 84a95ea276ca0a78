"""Other ranks are sent only what a step changes, and rebuild the whole step from that."""

import random
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest

from pdmesh.engine.executor.rank_group import RankExecutor, admitted_keys
from pdmesh.engine.executor.step_changes import StepDecoder, StepEncoder
from pdmesh.engine.scheduler.sequence import Sequence
from pdmesh.engine.scheduler.steps import ModelInput, SequenceInput
from pdmesh.kv.spans import NO_PAGE
from pdmesh.rpc.ranks import LocalRank, Rank
from pdmesh.sampling.params import SamplingParams
from tests.support.scheduling import FULL, STATE, WINDOW, scheduler_with

PLAIN = SamplingParams(withheld_token_ids=[])
PENALISED = replace(PLAIN, frequency_penalty=0.5, logit_bias=dict.fromkeys(range(100), 1.0))


class Replica:
    """A real scheduler, each of whose steps goes through an encoder and a decoder."""

    def __init__(self, pool_pages, **limits):
        self.scheduler = scheduler_with((FULL, WINDOW, STATE), pool_pages, **limits)
        self.encoder = StepEncoder(partial(admitted_keys, self.scheduler))
        self.decoder = StepDecoder()
        self.sizes = []

    def send(self, step):
        sequences = list(map(SequenceInput.of, step.scheduled_sequences))
        whole = ModelInput(sequences, arrived_pages=[3, 1], draft_steps=2)
        data = self.encoder.encode(whole)
        self.sizes.append(len(data))
        rebuilt = self.decoder.decode(data)
        for sequence in sequences:
            sequence.span.checkpoints = list(sequence.span.checkpoints)
        assert rebuilt == whole
        assert self.decoder.known_keys <= set(admitted_keys(self.scheduler))

    def finish(self, step, chance=random):
        for scheduled in step.scheduled_sequences:
            num_accepted = chance.randint(0, len(scheduled.draft_tokens))
            tokens = [*scheduled.draft_tokens[:num_accepted], 7]
            self.scheduler.finish(scheduled, tokens if scheduled.samples else [])

    def step(self, resting=()):
        self.scheduler.admit()
        step = self.scheduler.schedule(resting=resting)
        self.send(step)
        self.finish(step)


def test_ranks_rebuild_every_step_of_a_busy_scheduler():
    chance = random.Random(0)
    limits = {"prefix_cache": True, "slots_per_request": 3, "track_interval": 8}
    replica = Replica((24, 64, 18), max_draft_tokens=3, **limits)
    scheduler = replica.scheduler
    seen = Counter()
    for _ in range(600):
        if chance.random() < 0.15 and len(scheduler.waiting) < 3:
            prompt = [1] * chance.choice([0, 17]) + chance.choices(range(9), k=chance.randint(1, 9))
            sampling = chance.choice([PLAIN, PLAIN, PLAIN, PENALISED])
            scheduler.submit(Sequence(prompt, sampling, chance.choice([1, 9, 50])))
        seen["prefix hit"] += any(sequence.num_cached for sequence in scheduler.admit())
        if scheduler.admitted and chance.random() < 0.02:
            scheduler.release(chance.choice(scheduler.admitted))
            seen["abandoned"] += 1
        speculates = chance.random() < 0.3
        for sequence in scheduler.admitted:
            drafts = speculates and not sequence.prompt_tokens_pending
            sequence.draft_tokens = [4, 5, 6] if drafts else []
        resting = [each for each in scheduler.admitted if chance.random() < 0.1]
        seen["sat out"] += any(each.arrival in replica.decoder.known_keys for each in resting)
        step = scheduler.schedule(resting=resting)
        while scheduler.retracted:
            old = scheduler.retracted.pop()
            left = old.max_cached_tokens + 1 - len(old.tokens)
            scheduler.submit(Sequence(old.tokens[:], old.sampling, left, arrival=old.arrival))
            scheduler.admit()
            seen["retracted"] += 1
        for scheduled in step.scheduled_sequences:
            scheduled.masks = [chance.randbytes(4)]
            seen["window slid"] += NO_PAGE in scheduled.span.pages[1]
            seen["drafts"] += len(scheduled.draft_tokens)
            seen["checkpoint"] += len(scheduled.span.checkpoints)
            seen["history"] += scheduled.sequence.sampling.has_penalty
        replica.send(step)
        if overlapped := scheduler.schedule_overlapped(step):
            next_step = scheduler.queue_overlapped(overlapped)
            replica.send(next_step)
            seen["overlapped"] += 1
        replica.finish(step, chance)
        if overlapped:
            replica.finish(next_step, chance)
    assert len(seen) == 9
    assert min(seen.values()) >= 3, seen


def decoding(prompt_tokens):
    replica = Replica((3000, 3000, 3), chunk_tokens=4096)
    sequence = Sequence([1] * prompt_tokens, PENALISED, 100)
    replica.scheduler.submit(sequence)
    while len(sequence.tokens) < prompt_tokens + 2:
        replica.step()
    replica.sizes.clear()
    return replica, sequence


@pytest.mark.parametrize("prompt_tokens", [8, 10_000])
def test_a_decode_steps_bytes_do_not_grow_with_the_context(prompt_tokens):
    replica, sequence = decoding(prompt_tokens)
    for _ in range(4):
        replica.step()
        replica.step(resting=[sequence])
    assert max(replica.sizes) < 200


def test_ranks_forget_a_request_that_has_ended_and_not_one_that_sits_out():
    replica, sequence = decoding(8)
    replica.step(resting=[sequence])
    assert replica.decoder.known_keys == {sequence.arrival}
    replica.scheduler.release(sequence)
    replica.step()
    assert replica.decoder.known_keys == set()


class Recorded(Rank):
    def submit(self, call):
        return call.arguments[0]


class RecordedLocally(Recorded, LocalRank):
    pass


def test_a_step_is_encoded_once_for_all_other_ranks_and_never_for_a_lone_rank():
    model_input = ModelInput([])
    local = RecordedLocally(None)
    assert RankExecutor([local], [], True, encoder=None).execute(model_input) == [model_input]
    ranks = [local, Recorded(), Recorded()]
    first, second, third = RankExecutor(ranks, [], True, StepEncoder(list)).execute(model_input)
    assert first is model_input
    assert second is third
    assert StepDecoder().decode(second) == model_input
