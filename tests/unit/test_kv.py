import ctypes
import itertools
import mmap
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pdmesh.kv.allocator import PageAllocator
from pdmesh.kv.geometry import CacheGroup, Geometry, GroupKind, KvDtype, Layout
from pdmesh.kv.pool import KvPool
from pdmesh.kv.prefix import extend_keys
from pdmesh.kv.ranges import page_ranges
from pdmesh.kv.views import read_tokens
from tests.support.addresses import element_indices


@pytest.mark.parametrize("layout", list(Layout))
def test_every_element_lies_where_its_layout_says(layout):
    group, pages = CacheGroup(2, 3, 12, 4), [2, 0, 1]
    geometry = Geometry(8, layout, KvDtype.FLOAT32, (group,))
    pool = KvPool(geometry, [3], torch.device("cpu"))
    flat = pool.regions[0].view(torch.float32)
    flat.copy_(torch.arange(len(flat)))
    assert geometry.kv_item_len == 8 * 3 * 12 * 4
    for layer, is_key in itertools.product(range(2), (True, False)):
        cache = pool.layers[0][layer]
        found = read_tokens(cache.keys if is_key else cache.values, torch.tensor(pages), 24)
        expected = element_indices(geometry, group, is_key, pages, range(24), range(3))
        assert found.tolist() == expected[layer].tolist()


def test_a_vectorized_layout_refuses_a_page_size_that_it_cannot_store():
    with pytest.raises(ValueError, match="--page-size to be a multiple of 8, and it is 12"):
        Geometry(12, Layout.VECTORIZED_5D, KvDtype.BFLOAT16, (CacheGroup(1, 1, 64, 64),))


def test_a_geometry_survives_the_wire_and_a_false_one_is_refused():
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


@given(st.permutations(range(12)), st.permutations(range(12)), st.integers(0, 12))
def test_ranges_copy_exactly_the_listed_pages(source, destination, count):
    remote, local = np.arange(12 * 5), np.full(12 * 5, -1)
    ranges = page_ranges(0, 5, source[:count], destination[:count])
    for at, to, n in zip(ranges.remote_offsets, ranges.local_offsets, ranges.lengths, strict=True):
        local[to : to + n] = remote[at : at + n]
    expected = np.full((12, 5), -1)
    expected[destination[:count]] = remote.reshape(12, 5)[source[:count]]
    assert local.tolist() == expected.flatten().tolist()


def test_pages_merge_only_where_both_sides_are_consecutive():
    ranges = page_ranges(0, 10, [4, 5, 6, 7, 9], [0, 1, 3, 4, 5])
    assert ranges.lengths.tolist() == [20, 20, 10]


def test_a_page_has_one_owner():
    allocator = PageAllocator(4)
    first, second = allocator.allocate(2), allocator.allocate(1)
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


def test_remembered_pages_are_shared_then_cached_and_evicted_longest_unused_first():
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


def test_a_cache_takes_new_memory_only_once_it_has_missed_what_it_evicted():
    allocator, used = PageAllocator(1000, allowance=4), set()

    def ask(keys):
        """Returns how many were found."""
        missing = [key for key in keys if key not in allocator.keys]
        for key in missing:
            (page,) = allocator.allocate(1)
            allocator.remember(page, key)
            allocator.release([page])
            used.add(page)
        return len(keys) - len(missing)

    ask([b"once %d" % n for n in range(500)])
    assert len(used) == 5
    again = [b"again %d" % n for n in range(50)]
    found = [ask(again) for _ in range(4)]
    assert (found[0], found[-1]) == (0, 50)


def test_a_key_stands_for_the_salt_and_every_earlier_token():
    def keys(tokens, salt=""):
        return extend_keys([], tokens, 2, 2, salt)

    assert keys([1, 2, 3, 4, 5]) == extend_keys(keys([1, 2, 9, 9])[:1], [1, 2, 3, 4], 2, 2, "")
    assert len({*keys([1, 2, 3, 4]), *keys([0, 2, 3, 4]), *keys([1, 2, 3, 4], "x")}) == 6


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can be asked")
def test_prefaulting_makes_only_those_pages_resident_and_changes_none():
    group = CacheGroup(9, 3, 100, 100)  # Its pages don't end where the system's do.
    geometry = Geometry(7, Layout.NHD, KvDtype.FLOAT32, (group,))
    pool = KvPool(geometry, [200], torch.device("cpu"))
    region, size = pool.regions[0], geometry.page_bytes(group)
    assert size % mmap.PAGESIZE

    def is_resident(first, last):
        found = np.zeros(-(-len(region) // mmap.PAGESIZE), np.uint8)
        arguments = region.data_ptr(), len(region), found.ctypes.data
        assert ctypes.CDLL(None).mincore(*map(ctypes.c_size_t, arguments)) == 0
        return set(found[first * size // mmap.PAGESIZE : last * size // mmap.PAGESIZE] & 1)

    region[51 * size] = 7
    assert is_resident(80, 150) == {0}
    pool.prefault(0, 51, 150)
    assert is_resident(51, 150) == {1}
    assert is_resident(0, 30) == is_resident(170, 200) == {0}
    assert region.nonzero().tolist() == [[51 * size]]
