"""The KV cache's layouts, geometry, page allocator, prefix keys and memory."""

import ctypes
import itertools
import mmap
import sys

import numpy as np
import pytest
import torch

from pdmesh.kv.allocator import PageAllocator
from pdmesh.kv.geometry import CacheGroup, Geometry, GroupKind, KvDtype, Layout
from pdmesh.kv.keys import extend_keys
from pdmesh.kv.memory import KvMemory
from pdmesh.kv.views import read_tokens
from tests.support.addresses import element_indices


@pytest.mark.parametrize("layout", list(Layout))
def test_every_element_lies_where_its_layout_says(layout):
    group = CacheGroup(2, 3, 12, 4)
    pages = [2, 0, 1]
    geometry = Geometry(8, layout, KvDtype.FLOAT32, (group,))
    kv_memory = KvMemory(geometry, [3], torch.device("cpu"))
    flat = kv_memory.regions[0].view(torch.float32)
    flat.copy_(torch.arange(len(flat)))
    assert geometry.kv_item_len == 8 * 3 * 12 * 4
    for layer, is_key in itertools.product(range(2), (True, False)):
        cache = kv_memory.layers[0][layer]
        found = read_tokens(cache.keys if is_key else cache.values, torch.tensor(pages), 24)
        expected = element_indices(geometry, group, is_key, pages, range(24), range(3))
        assert found.tolist() == expected[layer].tolist()


def test_a_vectorized_layout_refuses_a_page_size_that_it_cannot_store():
    with pytest.raises(ValueError, match="--page-size to be a multiple of 8, and it is 12"):
        Geometry(12, Layout.VECTORIZED_5D, KvDtype.BFLOAT16, (CacheGroup(1, 1, 64, 64),))


def test_a_geometry_round_trips_through_its_proto_and_a_contradictory_one_is_refused():
    groups = (
        CacheGroup(2, 3, 64, 32),
        CacheGroup(1, 3, 64, 64, window=9),
        CacheGroup(1, 1, 24, 16, kind=GroupKind.LATENT, is_draft=True),
        CacheGroup(1, 2, 7, 0, kind=GroupKind.STATE, dtype=KvDtype.FLOAT32),
    )
    geometry = Geometry(16, Layout.HND, KvDtype.FLOAT16, groups)
    message = geometry.to_proto()
    assert Geometry.from_proto(message) == geometry
    message.kv_item_len += 2
    with pytest.raises(ValueError, match="contradicts"):
        Geometry.from_proto(message)


def test_a_page_is_released_only_once_and_never_allocated_while_quarantined():
    allocator = PageAllocator(4)
    first = allocator.allocate(2)
    second = allocator.allocate(1)
    allocator.quarantine(second)
    allocator.release(first)
    for pages in (first, second):
        with pytest.raises(KeyError):
            allocator.release(pages)
    assert allocator.allocate(3) == [0, 1, 3]
    with pytest.raises(ValueError, match="0 are free"):
        allocator.allocate(1)
    allocator.lift_quarantine(second)
    assert allocator.allocate(1) == second


def test_remembered_pages_are_shared_then_cached_and_evicted_least_recently_used_first():
    allocator = PageAllocator(3)
    for page, key in zip(allocator.allocate(2), (b"a", b"b"), strict=True):
        allocator.remember(page, key)
    assert allocator.share([b"a"]) == [0]
    allocator.release([0, 1])
    assert (allocator.free, allocator.in_use, allocator.cached) == (1, 1, 1)
    allocator.release([0])
    assert allocator.allocate(2) == [1, 2]
    assert list(allocator.keys) == [b"a"]
    allocator.flush()
    assert (allocator.free, allocator.cached, list(allocator.keys)) == (1, 0, [])


def test_the_prefix_cache_takes_new_memory_only_after_missing_pages_that_it_evicted():
    allocator = PageAllocator(1000, allowance=4)
    used = set()

    def look_up(keys):
        """Caches a page for each missing key, and returns the number of hits."""
        missing = [key for key in keys if key not in allocator.keys]
        for key in missing:
            (page,) = allocator.allocate(1)
            allocator.remember(page, key)
            allocator.release([page])
            used.add(page)
        return len(keys) - len(missing)

    look_up([b"once %d" % n for n in range(500)])
    assert len(used) == 5
    again = [b"again %d" % n for n in range(50)]
    found = [look_up(again) for _ in range(4)]
    assert (found[0], found[-1]) == (0, 50)


def test_a_prefix_key_depends_on_the_salt_and_every_earlier_token():
    def keys(tokens, salt=""):
        return extend_keys([], tokens, 2, 2, salt)

    assert keys([1, 2, 3, 4, 5]) == extend_keys(keys([1, 2, 9, 9])[:1], [1, 2, 3, 4], 2, 2, "")
    assert len({*keys([1, 2, 3, 4]), *keys([0, 2, 3, 4]), *keys([1, 2, 3, 4], "x")}) == 6


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can prefault pages")
def test_prefaulting_makes_only_the_given_pages_resident_and_changes_no_byte():
    group = CacheGroup(9, 3, 100, 100)  # These KV pages don't align with the system's pages.
    geometry = Geometry(7, Layout.NHD, KvDtype.FLOAT32, (group,))
    kv_memory = KvMemory(geometry, [200], torch.device("cpu"))
    region = kv_memory.regions[0]
    page_bytes = geometry.page_bytes(group)
    assert page_bytes % mmap.PAGESIZE

    def is_resident(first, last):
        found = np.zeros(-(-len(region) // mmap.PAGESIZE), np.uint8)
        arguments = region.data_ptr(), len(region), found.ctypes.data
        assert ctypes.CDLL(None).mincore(*map(ctypes.c_size_t, arguments)) == 0
        return set(
            found[first * page_bytes // mmap.PAGESIZE : last * page_bytes // mmap.PAGESIZE] & 1
        )

    region[51 * page_bytes] = 7
    assert is_resident(80, 150) == {0}
    kv_memory.prefault(0, 51, 150)
    assert is_resident(51, 150) == {1}
    assert is_resident(0, 30) == is_resident(170, 200) == {0}
    assert region.nonzero().tolist() == [[51 * page_bytes]]


@pytest.mark.parametrize(("head_dim", "num_pages"), [(8, 512), (2048, 64), (1 << 18, 0)])
def test_warming_up_covers_the_first_tokens_within_a_limit_of_bytes(
    monkeypatch, head_dim, num_pages
):
    geometry = Geometry(16, Layout.NHD, KvDtype.FLOAT32, (CacheGroup(4, 4, head_dim, head_dim),))
    kv_memory = KvMemory(geometry, [1], torch.device("cpu"))
    asked = []
    monkeypatch.setattr(kv_memory, "prefault", lambda *call: asked.append(call))
    kv_memory.warm_up()
    assert asked == [(0, 0, num_pages)]
