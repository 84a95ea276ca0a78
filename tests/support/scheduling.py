"""Drives a scheduler by hand, with no model."""

from pdmesh.engine.scheduler.limits import SchedulerLimits
from pdmesh.engine.scheduler.scheduler import Scheduler
from pdmesh.engine.scheduler.sequence import Sequence
from pdmesh.kv.geometry import CacheGroup, Geometry, GroupKind, KvDtype, Layout
from pdmesh.sampling.params import SamplingParams

FULL = CacheGroup(1, 1, 8, 8)
WINDOW = CacheGroup(1, 1, 8, 8, window=4)
STATE = CacheGroup(1, 1, 8, 0, kind=GroupKind.STATE)


def scheduler_with(groups=(FULL,), pool_pages=(16,), **limits):
    defaults = {"chunk_tokens": 10, "max_running": 6, "max_waiting": 99, "max_receiving": 2}
    geometry = Geometry(4, Layout.NHD, KvDtype.FLOAT32, groups)
    return Scheduler(geometry, SchedulerLimits(pool_pages, **defaults | limits))


def submit(scheduler, prompt_tokens, new_tokens=1, **options):
    sequence = Sequence([0] * prompt_tokens, SamplingParams(), new_tokens, **options)
    scheduler.submit(sequence)
    return sequence


def step(scheduler, paced_tokens=None):
    scheduler.admit()
    scheduled_sequences = scheduler.schedule(paced_tokens).scheduled_sequences
    for scheduled in scheduled_sequences:
        scheduler.finish(scheduled, [7] if scheduled.samples else [])
    return [(scheduled.start, scheduled.end) for scheduled in scheduled_sequences]


def run(scheduler, *lengths, **options):
    sequence = submit(scheduler, *lengths, **options)
    while step(scheduler):
        pass
    return sequence


def arrive(scheduler, sequence):
    sequence.tokens.append(7)
    scheduler.resume(sequence)
