"""Describes one batch's recurrent segments to csrc/recurrent.h."""

from array import array
from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pdmesh.kernels.base import DeltaGates
from pdmesh.kernels.cpu.arguments import address, rows_address
from pdmesh.kv.memory import LayerCache
from pdmesh.kv.spans import Segment

if TYPE_CHECKING:
    from pdmesh.kernels.cpu.kernels import NativeKernels


class NativeRecurrence:
    def __init__(self, kernels: "NativeKernels", segments: Sequence[Segment]) -> None:
        self._kernels = kernels
        self._segment_fields = array("q", chain.from_iterable(segments))
        self._segments_address = self._segment_fields.buffer_info()[0]
        self._num_segments = len(segments)
        self._end_row = max((each.first_row + each.rows for each in segments), default=0)
        self._last_slot = max((max(each.source, each.target) for each in segments), default=0)

    def segments(self, rows: int, num_slots: int) -> tuple[int, int]:
        """Returns the segments' address and number, if they fit so many rows and state slots."""
        if self._end_row > rows or self._last_slot >= num_slots:
            raise ValueError("the batch's states are not in this cache")
        return self._segments_address, self._num_segments

    def _state_fields(self, cache: LayerCache, rows: int, heads: int, width: int) -> list[int]:
        """Returns the address of the state's view, which must have this shape, and the segments."""
        view, _ = self._kernels.views(cache)
        if (view.heads, view.width) != (heads, width):
            raise ValueError("the batch's states are not in this cache")
        return [view.address, *self.segments(rows, view.num_pages)]

    def convolve(self, state: LayerCache, x: Tensor, weight: Tensor) -> Tensor:
        rows, heads, width = x.shape
        taps = len(weight)
        out = x.new_zeros(x.shape)
        self._kernels.module.convolve(
            rows_address(x, torch.float32, rows, heads, width),
            address(weight, taps, heads, width),
            out.data_ptr(),
            *self._state_fields(state, rows, heads, (taps - 1) * width),
            x.stride(0),
            width,
            taps,
            self._kernels.num_threads,
        )
        return out

    def delta(self, state: LayerCache, qkv: Sequence[Tensor], gates: DeltaGates) -> Tensor:
        queries, keys, values = qkv
        rows, key_heads, key_width = keys.shape
        _, heads, value_width = values.shape
        out = torch.zeros_like(values)
        self._kernels.module.delta(
            address(queries, rows, key_heads, key_width),
            address(keys, rows, key_heads, key_width),
            # Value heads that don't divide among the key heads fail this check of the shape.
            address(values, rows, heads // key_heads * key_heads, value_width),
            address(gates.steps, rows, heads),
            address(gates.rates, heads),
            address(gates.strengths, rows, heads),
            out.data_ptr(),
            *self._state_fields(state, rows, heads, key_width * value_width),
            key_heads,
            key_width,
            value_width,
            self._kernels.num_threads,
        )
        return out
