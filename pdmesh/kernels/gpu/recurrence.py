"""Describes one batch's segments to the recurrence kernels, in one array on the device."""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from pdmesh.kernels.base import DeltaGates
from pdmesh.kernels.gpu import recurrence_kernels as kernels
from pdmesh.kernels.gpu.launch import Launch
from pdmesh.kv.device import to_device
from pdmesh.kv.memory import LayerCache
from pdmesh.kv.spans import NO_PAGE, Segment

RUN_FIELDS: int = kernels.RUN_FIELDS.value
STOP_FIELDS: int = kernels.STOP_FIELDS.value
MAX_STOPS_PER_ROW = 2
"""After a token, a state may be stored as a checkpoint, and in its own slot."""
EMPTY_RUN = [Segment(0, 0, NO_PAGE, NO_PAGE)]
CONVOLVED_TOKENS = 16
MAX_PROGRAMS_PER_RUN = 32
DELTA_VALUE_DIMS = 16
"""A program takes this many columns of a state, which one warp can keep in its registers."""


def _runs(segments: Sequence[Segment]) -> list[list[Segment]]:
    """Joins each segment to the one before it, if it starts from that one's last state."""
    runs: list[list[Segment]] = []
    for segment in segments:
        if runs and segment.source == runs[-1][-1].target != NO_PAGE:
            runs[-1].append(segment)
        else:
            runs.append([segment])
    return runs


def _describe(runs: Sequence[Sequence[Segment]], device: torch.device) -> Tensor:
    headers = array("i")
    stops = array("i")
    for run in runs:
        first = run[0]
        stops_start = RUN_FIELDS * len(runs) + len(stops)
        headers.extend((first.first_row, _end_row(run), first.source, stops_start, len(run)))
        for segment in run:
            stops.extend((segment.first_row + segment.rows, segment.target))
    return to_device(torch.frombuffer(headers + stops, dtype=torch.int32), device)


def _end_row(segments: Sequence[Segment]) -> int:
    return max((segment.first_row + segment.rows for segment in segments), default=0)


def _last_slot(segments: Sequence[Segment]) -> int:
    return max((max(segment.source, segment.target) for segment in segments), default=NO_PAGE)


def _padding(rows: range) -> list[Segment]:
    return [Segment(row, 1, NO_PAGE, NO_PAGE) for row in rows]


class TritonRecurrence:
    def __init__(self, launch: Launch, segments: Sequence[Segment], device: torch.device) -> None:
        runs = _runs(segments)
        self._launch = launch
        self._num_runs = len(runs)
        self._longest_run = max(sum(segment.rows for segment in run) for run in runs)
        self._num_rows = sum(segment.rows for segment in segments)
        self._end_row = _end_row(segments)
        self._last_slot = _last_slot(segments)
        self._metadata = _describe(runs, device)

    def _states(self, cache: LayerCache, heads: int, width: int) -> Tensor:
        """Returns the states as [slot, head * width], if they have that shape and these slots."""
        states = cache.keys.view(len(cache.keys), -1)
        if states.shape[1] != heads * width or self._last_slot >= len(states):
            raise ValueError("the batch's states are not in this cache")
        return states

    def _output_like(self, x: Tensor) -> Tensor:
        if self._end_row > len(x):
            raise ValueError(f"the segments end at row {self._end_row}, and there are {len(x)}")
        return x.new_empty(x.shape) if self._num_rows == len(x) else x.new_zeros(x.shape)

    def convolve(self, state: LayerCache, x: Tensor, weight: Tensor) -> Tensor:
        taps, heads, width = weight.shape
        states = self._states(state, heads, (taps - 1) * width)
        x = x if x.stride()[1:] == (width, 1) else x.contiguous()
        out = self._output_like(x)
        tokens = 1 if self._longest_run == 1 else max(CONVOLVED_TOKENS, next_power_of_2(taps))
        self._launch(
            kernels.convolve,
            (self._num_runs, heads, min(cdiv(self._longest_run, tokens), MAX_PROGRAMS_PER_RUN)),
            x,
            weight,
            states,
            self._metadata,
            out,
            x.stride(0),
            states.stride(0),
            heads,
            width,
            taps,
            TAPS=next_power_of_2(taps),
            TOKENS=tokens,
            DIMS=next_power_of_2(width),
        )
        return out

    def delta(self, state: LayerCache, qkv: Sequence[Tensor], gates: DeltaGates) -> Tensor:
        _, keys, values = qkv
        _, key_heads, key_width = keys.shape
        _, heads, value_width = values.shape
        states = self._states(state, heads, key_width * value_width)
        out = self._output_like(values)
        self._launch(
            kernels.delta_rule,
            (self._num_runs, heads, cdiv(value_width, DELTA_VALUE_DIMS)),
            *(x.contiguous() for x in (*qkv, *gates)),
            states,
            self._metadata,
            out,
            states.stride(0),
            key_heads,
            key_width,
            heads,
            value_width,
            KEY_DIMS=next_power_of_2(key_width),
            VALUE_DIMS=DELTA_VALUE_DIMS,
            num_warps=1,
        )
        return out


class RefillableTritonRecurrence(TritonRecurrence):
    def __init__(self, launch: Launch, rows: int, num_slots: int, device: torch.device) -> None:
        super().__init__(launch, _padding(range(rows)), device)
        self._num_slots = num_slots
        self._metadata = self._metadata.new_zeros(
            rows * (RUN_FIELDS + MAX_STOPS_PER_ROW * STOP_FIELDS)
        )
        self.refill([])

    def refill(self, segments: Sequence[Segment]) -> None:
        end_row = _end_row(segments)
        if end_row > self._num_rows:
            raise ValueError(f"the batch has room only for {self._num_rows} rows")
        if _last_slot(segments) >= self._num_slots:
            raise ValueError("the batch's states are not in this cache")
        runs = _runs([*segments, *_padding(range(end_row, self._num_rows))])
        runs += [EMPTY_RUN] * (self._num_runs - len(runs))
        described = _describe(runs, self._metadata.device)
        self._metadata.narrow(0, 0, len(described)).copy_(described)
