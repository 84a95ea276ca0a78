"""The probe finds each back end's order, and KV then crosses to and from pdmesh's own pages."""

import itertools
from dataclasses import replace

import pytest
import torch

from pdmesh.errors import StartupError
from pdmesh.integrations.vllm.cache import LayerCache, arrange
from pdmesh.integrations.vllm.probe import ProbedLayer, UnknownOrderError, check_order, find_order
from pdmesh.kv.geometry import CacheGroup, Geometry, KvDtype, Layout
from pdmesh.kv.memory import KvMemory
from pdmesh.kv.views import FP8, Slab, copy_tokens
from pdmesh.kv_transfer.packer import Packer
from pdmesh.kv_transfer.pages import OwnPages
from pdmesh.kv_transfer.plan.pool_plan import Chunk, PoolPlan
from pdmesh.kv_transfer.transport.base import TransportError

LAYERS, BLOCKS, HEADS, TOKENS, DIM = 3, 12, 2, 16, 8
# vLLM names a stride order by its axes: layer, block, head, token (N) and content.
STRIDE_ORDERS = ["LBNHC", "LBHNC", "LHBNC", "BLNHC", "BLHNC", "BHLNC"]


def allocate(order="LBHNC", dtype=torch.float32, kernel_blocks=1):
    sizes = {"L": LAYERS, "B": BLOCKS * kernel_blocks, "H": HEADS, "N": TOKENS, "C": 2 * DIM}
    stored = torch.zeros([sizes[axis] for axis in order], dtype=dtype)
    return stored.permute([order.index(axis) for axis in "LBHNC"])


# Each of these views a block as K and V, both [token, head, dim], as some back end stores it.


def side_by_side(block):
    return block.transpose(0, 1).split(DIM, -1)


def transposed_keys(block):
    keys, values = block.view(HEADS, 2, -1).unbind(1)
    return keys.view(HEADS, DIM, TOKENS).permute(2, 0, 1), values.view(
        HEADS, TOKENS, DIM
    ).transpose(0, 1)


def in_tiles(block):
    """K has pairs of dims together and V pairs of tokens, so the views have further axes."""
    keys, values = block.view(HEADS, 2, -1).unbind(1)
    keys = keys.view(HEADS, DIM // 2, TOKENS, 2).permute(2, 0, 1, 3)
    return keys, values.view(HEADS, TOKENS // 2, DIM, 2).permute(1, 3, 0, 2)


def probed(cache, arrangement=side_by_side):
    def store(items, slots):
        for first in range(0, len(slots), TOKENS):
            places = arrangement(cache[slots[first] // TOKENS])
            for place, item in zip(places, items, strict=True):
                values = item[first : first + TOKENS].reshape(place.shape)
                place.copy_(
                    values.to(FP8).view(torch.uint8) if cache.dtype is torch.uint8 else values
                )

    block_size = TOKENS * len(cache) // BLOCKS
    return ProbedLayer(cache, BLOCKS, block_size, HEADS, (DIM, DIM), store)


def layer_cache(cache, arrangement=side_by_side, vllm_group=0, window=0):
    layer = probed(cache, arrangement)
    orders = find_order(layer)
    check_order(layer, orders)
    shape = CacheGroup(1, HEADS, DIM, DIM, window)
    return LayerCache(shape, KvDtype.FLOAT32, vllm_group, layer.block_size, cache, orders)


def hand_off(source, destination, chunk):
    """`source` and `destination` are each a geometry with its pages. Returns both checksums."""
    plan = PoolPlan((source[0],), (destination[0],), staged=True, always_scatters=True)
    staging = torch.full([1 << 20], 0xFF, dtype=torch.uint8)  # As floats, these bytes are NaN.
    sender, receiver = Packer(source[1], staging), Packer(destination[1], staging)
    (route,) = plan.routes
    sender.pack(plan, [route], chunk)
    receiver.scatter(plan, [route], chunk)
    return sender.source_checksum(plan, route, chunk), receiver.destination_checksum(
        plan, route, chunk
    )


def own_side(window=0):
    group = CacheGroup(LAYERS, HEADS, DIM, DIM, window)
    geometry = Geometry(4, Layout.HND, KvDtype.FLOAT32, (group,))
    memory = KvMemory(geometry, [32], torch.device("cpu"))
    return memory, (geometry, OwnPages(memory, copy_tokens))


def fill(memory, num_tokens):
    items = [torch.randn(LAYERS, num_tokens, HEADS, DIM) for _ in "kv"]
    for view, item in zip(memory.views[0], items, strict=True):
        Slab(view, range(32), 0, num_tokens).write(item)
    return items


@pytest.mark.parametrize(
    ("order", "arrangement", "kernel_blocks"),
    [
        *((order, side_by_side, 1) for order in STRIDE_ORDERS),
        ("LBNHC", side_by_side, 2),
        ("LBHNC", transposed_keys, 1),
        ("LBHNC", in_tiles, 2),
    ],
)
def test_kv_lands_where_the_back_end_reads_it_and_comes_back(order, arrangement, kernel_blocks):
    caches = allocate(order, kernel_blocks=kernel_blocks)
    description, pages = arrange([layer_cache(cache, arrangement) for cache in caches], BLOCKS)
    assert not caches.any()
    theirs = description.geometry, pages
    memory, ours = own_side()
    num_tokens = 2 * TOKENS * kernel_blocks + 5
    items = fill(memory, num_tokens)
    caches.fill_(torch.nan)
    blocks = [7, 2, 9]
    table = description.pools[0].pages_of([blocks])
    sent, arrived = hand_off(ours, theirs, Chunk(0, 0, num_tokens, range(32), table))
    assert sent == arrived

    kernel_table = [kernel_blocks * block + i for block in blocks for i in range(kernel_blocks)]
    for layer, item in itertools.product(range(LAYERS), range(2)):
        stored = [arrangement(caches[layer, block])[item] for block in kernel_table]
        tokens = torch.cat([each.reshape(TOKENS, HEADS, DIM) for each in stored])
        assert torch.equal(tokens[:num_tokens], items[item][layer])
        assert not tokens[num_tokens:].any()
    assert caches[:, : 2 * kernel_blocks].isnan().all()

    other, again = own_side()
    num_pages = other.geometry.pages_for(num_tokens - 4)
    hand_off(theirs, again, Chunk(0, 4, num_tokens, table, range(num_pages)))
    for view, item in zip(other.views[0], items, strict=True):
        assert torch.equal(Slab(view, range(32), 0, num_tokens - 4).read(), item[:, 4:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.uint8])
def test_the_probe_reads_narrow_types(dtype):
    layer = probed(allocate(dtype=dtype)[0], transposed_keys)
    assert find_order(layer) == find_order(probed(allocate()[0], transposed_keys))


@pytest.mark.parametrize(
    "change",
    [
        lambda item: item[torch.arange(TOKENS) ^ (torch.arange(TOKENS) >> 1)],
        lambda item: item.flip(2),
        lambda item: item * 2,
        lambda item: item[:, :1].expand_as(item),
    ],
    ids=["swizzled", "reversed", "rescaled", "a head lost"],
)
def test_an_order_that_strides_cannot_describe_is_refused(change):
    layer = probed(allocate()[0])
    odd = replace(layer, store=lambda items, slots: layer.store(list(map(change, items)), slots))
    with pytest.raises(UnknownOrderError):
        find_order(odd)


def test_a_layer_that_differs_from_the_probed_one_is_refused():
    first, second, _ = allocate()
    with pytest.raises(UnknownOrderError):
        check_order(probed(second, transposed_keys), find_order(probed(first)))


def test_a_window_crosses_although_its_groups_have_unequal_blocks_and_lack_the_first():
    small, large = allocate(), allocate(kernel_blocks=2)
    caches = [(small[2], 0), (large[0], 1), (small[0], 0)]
    layers = [layer_cache(cache, vllm_group=group, window=20) for cache, group in caches]
    description, pages = arrange(layers, BLOCKS)
    assert description.geometry.page_size == 2 * TOKENS
    theirs = description.geometry, pages
    memory, ours = own_side(window=20)
    keys, _ = fill(memory, 40)
    table = description.pools[0].pages_of([[0, 5, 3], [4, 6]])
    sent, arrived = hand_off(ours, theirs, Chunk(0, 0, 40, range(32), table))
    assert sent == arrived
    assert torch.equal(side_by_side(small[0, 5])[0], keys[2, 16:32])
    assert torch.equal(side_by_side(large[0, 12])[0][:8], keys[1, 32:])
    assert not small[:, 0].any()

    with pytest.raises(TransportError, match="no longer has the KV of token 12"):
        hand_off(theirs, ours, Chunk(0, 12, 40, table, range(7)))
    assert len(set(hand_off(theirs, ours, Chunk(0, 16, 40, table, range(6))))) == 1


def test_layers_with_kv_of_two_types_are_refused():
    first, second, _ = map(layer_cache, allocate())
    with pytest.raises(StartupError, match="float32 and fp8_e4m3"):
        arrange([first, replace(second, dtype=KvDtype.FP8_E4M3)], BLOCKS)
