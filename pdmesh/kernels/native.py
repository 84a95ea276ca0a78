"""The native CPU kernels (csrc/), which compute in float32 and are batch-invariant to the bit.

The extension takes bare addresses, so every shape and stride that it assumes is checked here.
"""

import importlib
import importlib.util
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pdmesh.kernels.base import Attention, Kernels, Linear, Table
from pdmesh.kv.allocator import Span
from pdmesh.kv.pool import LayerCache, allocate_bytes
from pdmesh.kv.views import FP8, Slab, convert

HALF_PANEL = 16
ARENA_BYTES = 256 << 20
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, FP8: 3}


def instruction_sets() -> list[str]:
    """The builds that are installed and that this CPU can run, best first."""
    try:
        portable = importlib.import_module("pdmesh.kernels._portable")
    except ImportError:
        return []
    names = [*portable.cpu_instruction_sets(), "portable"]
    return [name for name in names if importlib.util.find_spec(f"pdmesh.kernels._{name}")]


def _address(x: Tensor, *shape: int) -> int:
    """Address of a contiguous float32 tensor of this shape."""
    if x.shape != shape or x.dtype is not torch.float32 or not x.is_contiguous():
        raise ValueError(f"expected contiguous float32 {shape}, found {x.dtype} {tuple(x.shape)}")
    return x.data_ptr()


def _rows_address(x: Tensor, dtype: torch.dtype, *shape: int) -> int:
    """Address of [row, head, dim], in which only the rows may lie apart."""
    dense = x.stride(2) == 1 and (shape[1] == 1 or x.stride(1) == shape[2])
    if x.shape != shape or x.dtype is not dtype or not dense:
        raise ValueError(f"expected dense {dtype} rows {shape}, found {x.dtype} {tuple(x.shape)}")
    return x.data_ptr()


def _panels(rows: Tensor, gated: bool) -> Tensor:
    """[out, in] as [panel, half, column, in], padded with zeros."""
    if not gated:
        padded = functional.pad(rows, (0, 0, 0, -len(rows) % (2 * HALF_PANEL)))
        return padded.view(-1, 2, HALF_PANEL, rows.shape[1])
    halves = rows.view(2, -1, rows.shape[1])
    padded = functional.pad(halves, (0, 0, 0, -halves.shape[1] % HALF_PANEL))
    return padded.view(2, -1, HALF_PANEL, rows.shape[1]).transpose(0, 1)


class _Linear:
    def __init__(
        self, kernels: "NativeKernels", weight: Tensor, bias: Tensor | None, gated: bool
    ) -> None:
        self._kernels = kernels
        self._depth = weight.shape[1]
        self._columns = weight.shape[0] // (2 if gated else 1)
        self._gated = int(gated)
        panels = _panels(weight, gated)
        # Stored as [panel, in, half, column], but with the halves interleaved for bfloat16.
        order = (0, 3, 2, 1) if weight.dtype is torch.bfloat16 else (0, 3, 1, 2)
        stored = panels.permute(order)
        memory = kernels.allocate(stored.nbytes).view(weight.dtype).view(stored.shape).copy_(stored)
        self._panels = memory.permute([order.index(axis) for axis in range(4)])
        self._dtype_code = DTYPE_CODES[weight.dtype]
        self._bias = None if bias is None else _panels(bias.float()[:, None], gated).flatten()

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows = x.shape[0]
        out = x.new_empty((rows, self._columns))
        self._kernels.module.linear(
            _address(x, rows, self._depth),
            self._panels.data_ptr(),
            0 if self._bias is None else self._bias.data_ptr(),
            0 if residual is None else _address(residual, rows, self._columns),
            out.data_ptr(),
            rows,
            self._depth,
            self._columns,
            self._dtype_code,
            self._gated,
            self._kernels.num_threads,
        )
        return out

    def rows(self, ids: Tensor) -> Tensor:
        half = ids // HALF_PANEL
        return self._panels[half // 2, half % 2, ids % HALF_PANEL].float().contiguous()


class _CacheView:
    """A logical view of the cache, as csrc/cache.h describes one."""

    def __init__(self, view: Tensor) -> None:
        self._fields = array(
            "q", [view.data_ptr(), DTYPE_CODES[view.dtype], *view.shape, *view.stride()]
        )
        self.address = self._fields.buffer_info()[0]
        self.dtype = view.dtype
        self.num_pages = view.shape[0]
        self.page_size = view.shape[1] * view.shape[2]
        self.heads = view.shape[3]
        self.width = view.shape[4] * view.shape[5]


class _SlabArguments:
    """A slab, as csrc/copy.h describes one."""

    def __init__(self, slab: Slab) -> None:
        self._view = view = _CacheView(slab.view[:, 0])
        self._pages = pages = array("q", slab.pages)
        fits = 0 <= slab.first_token <= len(pages) * view.page_size - slab.num_tokens
        if not (fits and 0 <= min(pages) <= max(pages) < view.num_pages):
            raise ValueError("the tokens are not in this cache")
        self.shape = slab.view.shape[1], slab.num_tokens, view.heads, view.width
        self.fields = view.address, pages.buffer_info()[0], slab.view.stride(1), slab.first_token


class _Attention:
    def __init__(self, kernels: "NativeKernels", spans: Sequence[Span], page_size: int) -> None:
        self._kernels = kernels
        self._page_size = page_size
        self._num_spans = len(spans)
        self._rows = 0
        self._spans = array("q")
        self._pages = [array("q") for _ in spans[0].pages]
        for span in spans:
            rows, num_pages = span.end - span.start, -(-span.end // page_size)
            self._spans.extend((self._rows, rows, span.start, len(self._pages[0])))
            self._rows += rows
            for flat, pages in zip(self._pages, span.pages, strict=True):
                if len(pages) < num_pages:
                    raise ValueError(f"{span.end} tokens don't fit in {len(pages)} pages")
                flat.extend(pages[:num_pages])
        self._last_page = [max(pages) for pages in self._pages]

    def _tables(self, cache: LayerCache, view: _CacheView) -> tuple[int, int]:
        if self._last_page[cache.group] >= view.num_pages or self._page_size != view.page_size:
            raise ValueError("the batch's pages are not in this cache")
        return self._spans.buffer_info()[0], self._pages[cache.group].buffer_info()[0]

    def write(self, cache: LayerCache, keys: Tensor, values: Tensor) -> None:
        scales = cache.key_scale, cache.value_scale
        for view, x, scale in zip(self._kernels.views(cache), (keys, values), scales, strict=True):
            x = convert(x, view.dtype, scale)
            self._kernels.module.write_cache(
                _rows_address(x, view.dtype, self._rows, view.heads, view.width),
                view.address,
                *self._tables(cache, view),
                x.stride(0),
                self._num_spans,
            )

    def attend(self, cache: LayerCache, queries: Tensor, scale: float) -> Tensor:
        keys, values = self._kernels.views(cache)
        heads = queries.shape[1] // keys.heads * keys.heads
        out = queries.new_empty((self._rows, heads * values.width))
        self._kernels.module.attend(
            _rows_address(queries, torch.float32, self._rows, heads, keys.width),
            out.data_ptr(),
            keys.address,
            values.address,
            *self._tables(cache, keys),
            queries.stride(0),
            heads,
            self._num_spans,
            cache.window,
            self._kernels.num_threads,
            float(scale * cache.key_scale if keys.dtype is FP8 else scale),
        )
        return out.mul_(cache.value_scale) if values.dtype is FP8 else out


class NativeKernels(Kernels):
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, instruction_set: str, num_threads: int) -> None:
        self.name = f"native-{instruction_set}"
        self.module = importlib.import_module(f"pdmesh.kernels._{instruction_set}")
        self.num_threads = num_threads
        self._arena = torch.empty(0)
        self._views: dict[LayerCache, tuple[_CacheView, _CacheView]] = {}

    def allocate(self, num_bytes: int) -> Tensor:
        """Memory for weights, packed together so that they fill huge pages."""
        if len(self._arena) < num_bytes:
            self._arena = allocate_bytes(max(num_bytes, ARENA_BYTES), self.device)
        memory, self._arena = self._arena[:num_bytes], self._arena[num_bytes:]
        return memory

    def views(self, cache: LayerCache) -> tuple[_CacheView, _CacheView]:
        if cache not in self._views:
            self._views[cache] = _CacheView(cache.keys), _CacheView(cache.values)
        return self._views[cache]

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Table:
        return _Linear(self, weight, bias, gated=False)

    def gated_linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return _Linear(self, weight, bias, gated=True)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        x = x.contiguous()
        width = x.shape[-1]
        out = torch.empty_like(x)
        self.module.rms_norm(
            _address(x, *x.shape),
            _address(weight, width),
            out.data_ptr(),
            x.numel() // width,
            width,
            float(epsilon),
        )
        return out

    def rotate(self, x: Tensor, cos_sin: Tensor) -> None:
        rows, heads, width = x.shape
        self.module.rotate(
            _rows_address(x, torch.float32, rows, heads, width),
            _address(cos_sin, rows, width),
            rows,
            x.stride(0),
            heads,
            width,
        )

    def attention(self, spans: Sequence[Span], page_size: int) -> Attention:
        return _Attention(self, spans, page_size)

    def copy_tokens(self, source: Slab, destination: Slab, scales: Tensor) -> None:
        if source.view.dtype is not destination.view.dtype:
            return super().copy_tokens(source, destination, scales)
        ends = _SlabArguments(source), _SlabArguments(destination)
        if ends[0].shape != ends[1].shape:
            raise ValueError(f"can't copy {ends[0].shape} to {ends[1].shape}")
        self.module.copy_tokens(*ends[0].fields, *ends[1].fields, *ends[0].shape[:2])
        return None
