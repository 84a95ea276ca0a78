"""Sends a replica's other ranks only what a step has changed, encoded once for them all.

A request's page tables, history and sampling parameters outlast a step. The encoder and each
rank's decoder keep equal copies of them, and apply the same changes in the same order.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, count
from operator import ne
from typing import NamedTuple

from pdmesh.engine.scheduler.steps import ModelInput, SequenceInput
from pdmesh.rpc.codec import Codec
from pdmesh.sampling.params import SamplingParams


class _Splice(NamedTuple):
    """`values` replace the entries from `start` to `end` of one of a request's lists."""

    list_index: int
    start: int
    end: int
    values: Sequence[int]


class _Change(NamedTuple):
    num_lists: int
    splices: list[_Splice]
    new_sampling: SamplingParams | None
    samples: bool


class _Step(NamedTuple):
    model_input: ModelInput
    """Its sequences lack their page tables, histories and sampling parameters."""
    changes: list[_Change]
    """There is one for each of those sequences."""
    ended_keys: list[int]


_CODEC = Codec(_Step)


@dataclass(slots=True)
class _Request:
    """What the ranks remember of a request."""

    lists: list[list[int]] = field(default_factory=list)
    """The first is the history, and the others are the page tables."""
    sampling: SamplingParams | None = None

    def change_to(self, sequence: SequenceInput) -> _Change:
        wanted = [sequence.history, *sequence.span.pages]
        splices = []
        for index, new in enumerate(wanted):
            splices += _splices(index, self.lists[index] if self.lists else [], new)
        new_sampling = None if sequence.sampling is self.sampling else sequence.sampling
        return _Change(len(wanted), splices, new_sampling, sequence.sampling is not None)

    def apply(self, change: _Change) -> None:
        self.lists = self.lists or [[] for _ in range(change.num_lists)]
        for index, start, end, values in change.splices:
            self.lists[index][start:end] = values
        self.sampling = change.new_sampling or self.sampling


def _splices(index: int, old: list[int], new: Sequence[int]) -> list[_Splice]:
    """A list grows at its end, and a window's table also loses a run of pages before that."""
    if old == new:
        return []
    splices = []
    num_common = min(len(old), len(new))
    if old != new[: len(old)] and (changed := list(compress(count(), map(ne, old, new)))):
        start = changed[0]
        end = changed[-1] + 1
        splices.append(_Splice(index, start, end, new[start:end]))
    if len(old) != len(new):
        splices.append(_Splice(index, num_common, len(old), new[num_common:]))
    return splices


class StepEncoder:
    def __init__(self, admitted_keys: Callable[[], Iterable[int]]) -> None:
        """`admitted_keys` tells a request that sits a step out from one that has ended."""
        self._admitted_keys = admitted_keys
        self._requests: dict[int, _Request] = defaultdict(_Request)

    def encode(self, model_input: ModelInput) -> bytes:
        """Every decoder must get every result, in order."""
        ended_keys = self._requests.keys() - {sequence.key for sequence in model_input.sequences}
        if ended_keys:
            ended_keys.difference_update(self._admitted_keys())
        for key in ended_keys:
            del self._requests[key]
        sequences = []
        changes = []
        for sequence in model_input.sequences:
            request = self._requests[sequence.key]
            change = request.change_to(sequence)
            request.apply(change)
            changes.append(change)
            span = replace(sequence.span, pages=())
            sequences.append(replace(sequence, span=span, sampling=None, history=[]))
        stripped = replace(model_input, sequences=sequences)
        return _CODEC.encode(_Step(stripped, changes, list(ended_keys)))


class StepDecoder:
    def __init__(self) -> None:
        self._requests: dict[int, _Request] = defaultdict(_Request)

    @property
    def known_keys(self) -> set[int]:
        return set(self._requests)

    def decode(self, data: bytes) -> ModelInput:
        """The result's page tables and histories hold only until the next call."""
        step = _CODEC.decode(data)
        for key in step.ended_keys:
            del self._requests[key]
        for sequence, change in zip(step.model_input.sequences, step.changes, strict=True):
            request = self._requests[sequence.key]
            request.apply(change)
            sequence.history = request.lists[0]
            sequence.span.pages = request.lists[1:]
            sequence.sampling = request.sampling if change.samples else None
        return step.model_input
