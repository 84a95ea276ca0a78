"""The native CPU kernels (csrc/), which take float32 tensors and are batch-invariant to the bit."""

import ctypes
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from pdmesh.kernels.base import Attention, EmbeddingTable, Kernels, Linear, Recurrence
from pdmesh.kernels.cpu.arguments import CacheView, SlabArguments, address, rows_address
from pdmesh.kernels.cpu.attention import NativeAttention
from pdmesh.kernels.cpu.experts import NativeExperts, NativeRouter
from pdmesh.kernels.cpu.linear import NativeHeadLinear, NativeLinear
from pdmesh.kernels.cpu.packing import Packer
from pdmesh.kernels.cpu.precision import FLOAT32, INSTRUCTION_SETS, Precision, Product
from pdmesh.kernels.cpu.recurrence import NativeRecurrence
from pdmesh.kernels.cpu.stack import NativeLayerStack
from pdmesh.kernels.experts import Experts, GatedMlp, Router, Routing
from pdmesh.kernels.fusion import FusedLayer, LayerStack
from pdmesh.kernels.matrix import Matrix, Quantised
from pdmesh.kv.memory import KvMemory, LayerCache, allocate_bytes
from pdmesh.kv.spans import Segment, TokenSpan
from pdmesh.kv.views import Copy

ARENA_BYTES = 256 << 20
CACHE_LINE_BYTES = 64
_IDLE_FLAGS: list[ctypes.c_bool] = []
"""Native threads read these until the process exits, so they must never be freed."""


class NativeKernels(Kernels):
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(
        self, instruction_set: str, num_threads: int, precision: Precision = FLOAT32
    ) -> None:
        self.name = f"native-{instruction_set}"
        self._instruction_set = INSTRUCTION_SETS[instruction_set]
        self._precision = precision
        self.module = self._instruction_set.load()
        self.num_threads = num_threads
        self._arena_left = torch.empty(0)
        """The unused end of the newest arena."""
        self._views: dict[LayerCache, tuple[CacheView, CacheView]] = {}

    @property
    def product_dtype(self) -> torch.dtype:
        return self._precision.dtype

    def borrow(self, is_idle: ctypes.c_bool, cpus: Iterable[int], num_threads: int) -> None:
        """Adds threads on another worker's `cpus`, which compute only while `is_idle` is set.

        A process may call this only once.
        """
        _IDLE_FLAGS.append(is_idle)
        cpu_list = array("q", cpus)
        cpus_address, num_cpus = cpu_list.buffer_info()
        self.module.borrow(ctypes.addressof(is_idle), cpus_address, num_cpus, num_threads)

    def _allocate(self, num_bytes: int) -> Tensor:
        """Returns room for weights in an arena, where together they fill huge pages."""
        padded_bytes = -(-num_bytes // CACHE_LINE_BYTES) * CACHE_LINE_BYTES
        with self._loading_lock:
            if len(self._arena_left) < padded_bytes:
                self._arena_left = allocate_bytes(max(padded_bytes, ARENA_BYTES), self.device)
            memory = self._arena_left[:num_bytes]
            self._arena_left = self._arena_left[padded_bytes:]
            self.count_weight_bytes(padded_bytes)
        return memory

    def views(self, cache: LayerCache) -> tuple[CacheView, CacheView]:
        """Returns the layer's K and V views, which stay valid for as long as these kernels."""
        if cache not in self._views:
            self._views[cache] = CacheView(cache.keys), CacheView(cache.values)
        return self._views[cache]

    def attention_product(self, keys: CacheView) -> Product:
        """Attention rounds nothing unless the cache is in bfloat16."""
        if keys.dtype is not torch.bfloat16:
            return Product.IN_FLOAT32
        return self._instruction_set.float_product(self._precision, on_bfloat16=True)

    def _product_with(self, weight: Matrix) -> Product:
        is_quantised = isinstance(weight, Quantised)
        if isinstance(weight, Quantised) and weight.is_integer and self._precision.int8_activations:
            return self._instruction_set.int8_product
        return self._instruction_set.float_product(self._precision, on_bfloat16=not is_quantised)

    def _layer(
        self, projections: Sequence[Matrix], bias: Tensor | None, product: Product
    ) -> NativeLinear:
        packer = Packer(self.module, self._allocate, self.num_threads)
        return NativeLinear(self.module, packer, self.num_threads, projections, bias, product)

    def linear(self, weight: Matrix, bias: Tensor | None = None) -> EmbeddingTable:
        return self._layer([weight], bias, self._product_with(weight))

    def unrounded_linear(self, weight: Tensor, bias: Tensor | None = None) -> EmbeddingTable:
        return self._layer([weight], bias, Product.IN_FLOAT32)

    def gated_linear(self, gate: Matrix, up: Matrix, bias: Tensor | None = None) -> Linear:
        return self._layer([gate, up], bias, self._product_with(gate))

    def head_linear(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        product = self._product_with(weight)
        return NativeHeadLinear([self._layer([head], None, product) for head in weight])

    def router(self, weight: Tensor, routing: Routing) -> Router:
        gate = self._layer([weight.float()], None, Product.IN_FLOAT32)
        return NativeRouter(self.module, gate, routing)

    def experts(self, by_id: Mapping[int, GatedMlp], hidden_size: int, num_experts: int) -> Experts:
        return NativeExperts(self.module, by_id, hidden_size)

    def sigmoid(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        out = torch.empty_like(x)
        self.module.sigmoids(address(x, *x.shape), out.data_ptr(), x.numel())
        return out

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

    def attention(self, spans: Sequence[TokenSpan], page_size: int) -> Attention:
        return NativeAttention(self, spans, page_size)

    def stack(self, layers: Sequence[FusedLayer], kv_memory: KvMemory) -> LayerStack | None:
        stack = NativeLayerStack(self, layers, kv_memory)
        return stack if stack.can_write_caches else None

    def recurrence(self, segments: Sequence[Segment]) -> Recurrence:
        return NativeRecurrence(self, segments)

    def copy_tokens(self, copies: Sequence[Copy]) -> None:
        dtypes = {copy.source.view.dtype for copy in copies}
        dtypes |= {copy.destination.view.dtype for copy in copies}
        if len(dtypes) != 1:
            super().copy_tokens(copies)  # Only torch converts between types.
            return
        # The fields point into these objects, which must outlive the call.
        pairs = [(SlabArguments(copy.source), SlabArguments(copy.destination)) for copy in copies]
        first_source, _ = pairs[0]
        layers_and_tokens = first_source.shape[:2]
        fields = array("q")
        for source, destination in pairs:
            if source.shape != destination.shape or source.shape[:2] != layers_and_tokens:
                raise ValueError(
                    f"can't copy {source.shape} to {destination.shape} in {layers_and_tokens}"
                )
            fields.extend(source.fields)
            fields.extend(destination.fields)
        self.module.copy_tokens(fields.buffer_info()[0], len(copies), *layers_and_tokens)
