"""The byte ranges that copy whole pages."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pdmesh.kv_transfer.transport.ranges import page_ranges

NUM_PAGES = 12
PAGE_BYTES = 5
UNWRITTEN = -1
PAGE_ORDERS = st.permutations(range(NUM_PAGES))


@given(PAGE_ORDERS, PAGE_ORDERS, st.integers(0, NUM_PAGES))
def test_ranges_copy_exactly_the_listed_pages(source, destination, count):
    remote = np.arange(NUM_PAGES * PAGE_BYTES)
    local = np.full(NUM_PAGES * PAGE_BYTES, UNWRITTEN)
    ranges = page_ranges(0, PAGE_BYTES, source[:count], destination[:count])
    rows = zip(ranges.remote_offsets, ranges.local_offsets, ranges.lengths, strict=True)
    for remote_offset, local_offset, length in rows:
        local[local_offset : local_offset + length] = remote[remote_offset : remote_offset + length]
    expected = np.full((NUM_PAGES, PAGE_BYTES), UNWRITTEN)
    expected[destination[:count]] = remote.reshape(NUM_PAGES, PAGE_BYTES)[source[:count]]
    assert local.tolist() == expected.flatten().tolist()


def test_pages_merge_into_one_range_only_where_both_sides_are_consecutive():
    ranges = page_ranges(0, 10, [4, 5, 6, 7, 9], [0, 1, 3, 4, 5])
    assert ranges.lengths.tolist() == [20, 20, 10]
