"""Finds where an attention back end really puts each element of a block.

A cache tensor's shape says little: on a CPU each head holds K as [dim, token] and then V as
[token, dim], under the shape that a GPU uses for K and V side by side. So the probe has the back
end's own kernel store numbered elements, sees where they land, and fits strides to that.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pdmesh.kv.views import FP8

RADIX = 15
"""Elements are numbered in digits from 1 to 15, which every cache type holds exactly."""
SCRATCH_BLOCK = 1


class UnknownOrderError(Exception):
    """The elements of a block lie in no order that strides can describe."""


class Axis(NamedTuple):
    size: int
    stride: int


@dataclass(frozen=True)
class ItemOrder:
    """Where a layer's K or V lies in a block. Offsets and strides count elements."""

    offset: int
    block_stride: int
    token_axes: tuple[Axis, ...]
    """A token's index is split over these axes, outermost first, and so is a dim's."""
    head_axis: Axis
    dim_axes: tuple[Axis, ...]

    def view(self, cache: Tensor, num_blocks: int, layers: Axis) -> Tensor:
        """Returns [block, layer, *token axes, head, *dim axes], from the first layer's cache."""
        blocks = Axis(num_blocks, self.block_stride)
        axes = [blocks, layers, *self.token_axes, self.head_axis, *self.dim_axes]
        sizes, strides = zip(*axes, strict=True)
        return cache.as_strided(sizes, strides, int(cache.storage_offset()) + self.offset)


@dataclass(frozen=True)
class ProbedLayer:
    cache: Tensor
    """Its first axis counts the kernel's blocks, of which one of vLLM's may span several."""
    num_blocks: int
    block_size: int
    num_heads: int
    dims: tuple[int, ...]
    """The head size of K, and then that of V if V is stored."""
    store: Callable[[list[Tensor], Tensor], None]
    """The kernel. It takes K and any V as [token, head, dim] in float32, and each token's slot."""

    @property
    def kernel_blocks(self) -> int:
        """The number of the kernel's blocks in one of vLLM's."""
        return len(self.cache) // self.num_blocks


def find_order(layer: ProbedLayer) -> list[ItemOrder]:
    """Returns the order of K and of any V. The cache must not be in use."""
    num_tokens = layer.block_size // layer.kernel_blocks
    shapes = [(num_tokens, layer.num_heads, dim) for dim in layer.dims]
    sizes = [math.prod(shape) for shape in shapes]
    numbers = _landed_numbers(layer, shapes, sum(sizes))
    block = layer.cache[0]
    places = _offsets([Axis(*axis) for axis in zip(block.shape, block.stride(), strict=True)])
    is_written = numbers >= 0
    found, by_number = numbers[is_written].sort()
    if not torch.equal(found, torch.arange(sum(sizes))):
        raise UnknownOrderError("it doesn't store each element once, and as it was given")
    offsets = places[is_written][by_number].split_with_sizes(sizes)
    return [_fit(layer, item.view(shape)) for item, shape in zip(offsets, shapes, strict=True)]


def check_order(layer: ProbedLayer, orders: Sequence[ItemOrder]) -> None:
    """Stores a whole block of random values, and reads them back in these orders."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(layer.block_size, layer.num_heads, dim) for dim in layer.dims]
    items = [torch.randint(1, RADIX + 1, shape, generator=generator).float() for shape in shapes]
    scratch = _store_in_scratch(layer, items)
    views = [order.view(layer.cache, layer.num_blocks, Axis(1, 0)) for order in orders]
    found = [_as_floats(view[SCRATCH_BLOCK]).flatten() for view in views]
    is_same = all(map(torch.equal, found, map(torch.flatten, items)))
    scratch.zero_()
    if not is_same:
        raise UnknownOrderError("a test block didn't read back as it was stored")


def _landed_numbers(layer: ProbedLayer, shapes: list[tuple[int, int, int]], count: int) -> Tensor:
    """Returns the number of the element in each place of a kernel's block, or -1 for none."""
    numbers = torch.zeros(layer.cache[0].numel(), dtype=torch.int64)
    weight = 1
    while weight <= count:
        digits = (torch.arange(count) // weight % RADIX + 1).float()
        items = digits.split_with_sizes([math.prod(shape) for shape in shapes])
        shaped = [item.view(shape) for item, shape in zip(items, shapes, strict=True)]
        scratch = _store_in_scratch(layer, shaped)
        numbers += (_as_floats(scratch[0]).flatten().round().long() - 1) * weight
        scratch.zero_()
        weight *= RADIX
    return numbers.clamp(min=-1)


def _store_in_scratch(layer: ProbedLayer, items: list[Tensor]) -> Tensor:
    """Returns the scratch block, which holds only these tokens."""
    device = layer.cache.device
    scratch = layer.cache.narrow(0, SCRATCH_BLOCK * layer.kernel_blocks, layer.kernel_blocks)
    scratch.zero_()
    slots = SCRATCH_BLOCK * layer.block_size + torch.arange(len(items[0]), device=device)
    layer.store([item.to(device) for item in items], slots)
    return scratch


def _as_floats(elements: Tensor) -> Tensor:
    """A cache of bytes holds fp8."""
    return (elements.view(FP8) if elements.dtype is torch.uint8 else elements).float().cpu()


def _offsets(axes: Sequence[Axis]) -> Tensor:
    """Returns the offset of every element, with the last axis counting fastest."""
    offsets = torch.zeros(1, dtype=torch.int64)
    for size, stride in axes:
        offsets = (offsets[:, None] + torch.arange(size) * stride).flatten()
    return offsets


def _fit(layer: ProbedLayer, offsets: Tensor) -> ItemOrder:
    """`offsets` is [token, head, dim], within one of the kernel's blocks."""
    first = int(offsets[0, 0, 0])
    tokens = _split_axis(offsets[:, 0, 0] - first)
    heads = _split_axis(offsets[0, :, 0] - first) or [Axis(1, 0)]
    dims = _split_axis(offsets[0, 0, :] - first)
    if len(heads) > 1 or not torch.equal(
        first + _offsets(tokens + heads + dims), offsets.flatten()
    ):
        raise UnknownOrderError("no strides describe where it puts tokens, heads and dims")
    kernel_blocks = Axis(layer.kernel_blocks, layer.cache.stride(0))
    block_stride = kernel_blocks.size * kernel_blocks.stride
    return ItemOrder(first, block_stride, (kernel_blocks, *tokens), heads[0], tuple(dims))


def _split_axis(offsets: Tensor) -> list[Axis]:
    """Returns the axes, outermost first, that reach these offsets if any axes do."""
    axes: list[Axis] = []
    while len(offsets) > 1:
        stride = int(offsets[1])
        if stride < 0:
            raise UnknownOrderError("it stores an axis backwards")
        is_on_axis = offsets == torch.arange(len(offsets)) * stride
        size = int(is_on_axis.cumprod(0).sum())
        axes.insert(0, Axis(size, stride))
        offsets = offsets[::size]
    return axes
