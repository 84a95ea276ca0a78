"""The native CPU kernels (csrc/), which compute in float32 and are batch-invariant to the bit."""

import ctypes
import importlib
import importlib.util
from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

import torch
from torch import Tensor

from pdmesh.kernels.base import (
    Attention,
    DenseLayer,
    Gates,
    Kernels,
    Linear,
    Recurrence,
    Stack,
    Table,
)
from pdmesh.kernels.matrix import Matrix
from pdmesh.kernels.native_args import CacheView, SlabArguments, address, rows_address
from pdmesh.kernels.native_attention import NativeAttention
from pdmesh.kernels.native_linear import NativeLinear
from pdmesh.kernels.native_stack import NativeStack
from pdmesh.kv.pool import KvPool, LayerCache, allocate_bytes
from pdmesh.kv.spans import Segment, Span
from pdmesh.kv.views import Copy

ARENA_BYTES = 256 << 20
CACHE_LINE = 64
_READ_FOR_EVER: list[ctypes.c_bool] = []


def instruction_sets() -> list[str]:
    """The builds that are installed and that this CPU can run, best first."""
    try:
        portable = importlib.import_module("pdmesh.kernels._portable")
    except ImportError:
        return []
    names = [*portable.cpu_instruction_sets(), "portable"]
    return [name for name in names if importlib.util.find_spec(f"pdmesh.kernels._{name}")]


class _Recurrence:
    def __init__(self, kernels: "NativeKernels", segments: Sequence[Segment]) -> None:
        self._kernels = kernels
        self._fields = array("q", chain.from_iterable(segments))
        self._segments = self._fields.buffer_info()[0], len(segments)
        self._last_row = max((s.first_row + s.rows for s in segments), default=0)
        self._last_slot = max((max(s.source, s.target) for s in segments), default=0)

    def _state(self, cache: LayerCache, rows: int, heads: int, width: int) -> int:
        view = self._kernels.views(cache)[0]
        fits = self._last_row <= rows and self._last_slot < view.num_pages
        if not fits or (view.heads, view.width) != (heads, width):
            raise ValueError("the batch's states are not in this cache")
        return view.address

    def convolve(self, state: LayerCache, x: Tensor, weight: Tensor) -> Tensor:
        (rows, heads, width), taps = x.shape, len(weight)
        if state.keys.dtype is not torch.float32:
            raise ValueError(f"expected a float32 state, found {state.keys.dtype}")
        out = x.new_zeros(x.shape)
        self._kernels.module.convolve(
            rows_address(x, torch.float32, rows, heads, width),
            address(weight, taps, heads, width),
            out.data_ptr(),
            self._state(state, rows, heads, (taps - 1) * width),
            *self._segments,
            *(x.stride(0), width, taps, self._kernels.num_threads),
        )
        return out

    def delta(self, state: LayerCache, qkv: Sequence[Tensor], gates: Gates) -> Tensor:
        (rows, key_heads, depth), (_, heads, width) = qkv[1].shape, qkv[2].shape
        out = torch.zeros_like(qkv[2])
        self._kernels.module.delta(
            *(address(x, rows, key_heads, depth) for x in qkv[:2]),
            address(qkv[2], rows, heads // key_heads * key_heads, width),
            address(gates.steps, rows, heads),
            address(gates.rates, heads),
            address(gates.strengths, rows, heads),
            out.data_ptr(),
            self._state(state, rows, heads, depth * width),
            *self._segments,
            *(key_heads, depth, width, self._kernels.num_threads),
        )
        return out


class NativeKernels(Kernels):
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, instruction_set: str, num_threads: int) -> None:
        self.name = f"native-{instruction_set}"
        self.module = importlib.import_module(f"pdmesh.kernels._{instruction_set}")
        self.num_threads = num_threads
        self._arena = torch.empty(0)
        self._arenas: list[Tensor] = []
        self._views: dict[LayerCache, tuple[CacheView, CacheView]] = {}

    def borrow(self, is_idle: ctypes.c_bool, cpus: Iterable[int], num_threads: int) -> None:
        """Adds threads on `cpus` that compute only while `is_idle` is set. Once in a process."""
        _READ_FOR_EVER.append(is_idle)
        listed = array("q", cpus)
        self.module.borrow(ctypes.addressof(is_idle), *listed.buffer_info(), num_threads)

    def _keep(self, x: Tensor) -> Tensor:
        """Copies weights into an arena, where together they fill huge pages."""
        size = -(-x.nbytes // CACHE_LINE) * CACHE_LINE
        if len(self._arena) < size:
            self._arena = allocate_bytes(max(size, ARENA_BYTES), self.device)
            self._arenas.append(self._arena)
        memory, self._arena = self._arena[: x.nbytes], self._arena[size:]
        self.weight_bytes += size
        return memory.view(x.dtype).view(x.shape).copy_(x)

    def views(self, cache: LayerCache) -> tuple[CacheView, CacheView]:
        if cache not in self._views:
            self._views[cache] = CacheView(cache.keys), CacheView(cache.values)
        return self._views[cache]

    def linear(self, weight: Matrix, bias: Tensor | None = None) -> Table:
        return NativeLinear(self.module, self._keep, self.num_threads, weight, bias, False)

    def gated_linear(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        return NativeLinear(self.module, self._keep, self.num_threads, weight, bias, True)

    def head_linear(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        layers = list(map(self.linear, weight))

        def apply(x: Tensor) -> Tensor:
            pairs = zip(layers, x.transpose(0, 1).contiguous(), strict=True)
            return torch.stack([layer(rows) for layer, rows in pairs], 1)

        return apply

    def _exponential(self, x: Tensor, is_sigmoid: bool) -> Tensor:
        x = x.contiguous()
        out = torch.empty_like(x)
        self.module.exponential(address(x, *x.shape), out.data_ptr(), x.numel(), int(is_sigmoid))
        return out

    def exp(self, x: Tensor) -> Tensor:
        return self._exponential(x, False)

    def sigmoid(self, x: Tensor) -> Tensor:
        return self._exponential(x, True)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        x = x.contiguous()
        width = x.shape[-1]
        out = torch.empty_like(x)
        self.module.rms_norm(
            address(x, *x.shape),
            address(weight, width),
            out.data_ptr(),
            x.numel() // width,
            width,
            float(epsilon),
        )
        return out

    def rotate(self, x: Tensor, cos_sin: Tensor) -> None:
        rows, heads, width = x.shape
        rotated = min(width, cos_sin.shape[1])
        self.module.rotate(
            rows_address(x, torch.float32, rows, heads, width),
            address(cos_sin, rows, rotated),
            rows,
            x.stride(0),
            heads,
            width,
            rotated,
        )

    def attention(self, spans: Sequence[Span], page_size: int) -> Attention:
        return NativeAttention(self, spans, page_size)

    def stack(self, layers: Sequence[DenseLayer], pool: KvPool) -> Stack | None:
        if not NativeStack.suits(layers, pool):
            return None
        return NativeStack(self.module.run_stack, self.views, layers, pool)

    def recurrence(self, segments: Sequence[Segment]) -> Recurrence:
        return _Recurrence(self, segments)

    def copy_tokens(self, copies: Sequence[Copy]) -> None:
        slabs = [slab for copy in copies for slab in (copy.source, copy.destination)]
        if len({slab.view.dtype for slab in slabs}) != 1:
            return super().copy_tokens(copies)
        ends = list(map(SlabArguments, slabs))
        extent = ends[0].shape[:2]
        for source, destination in zip(ends[::2], ends[1::2], strict=True):
            if source.shape != destination.shape or source.shape[:2] != extent:
                raise ValueError(f"can't copy {source.shape} to {destination.shape} in {extent}")
        fields = array("q", (field for end in ends for field in end.fields))
        self.module.copy_tokens(fields.buffer_info()[0], len(copies), *extent)
        return None
