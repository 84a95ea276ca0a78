"""Finds the byte ranges that copy one route's KV straight from prefill's pages into decode's.

If both sides store a page alike, a range is one or more whole pages. Otherwise the tokens are
cut into *tiles*, whose length divides both page sizes, so that no tile crosses a page on either
side. Every tile, in every layer, consists of the same *runs*: stretches of bytes that are
contiguous on both sides. So the runs are found once, element by element, and numpy repeats them
over the tiles and layers. No Python runs for each token or page.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pdmesh.kv.geometry import CacheGroup, Geometry, GroupKind
from pdmesh.kv.layouts import item_views
from pdmesh.kv_transfer.plan.chunk import Chunk
from pdmesh.kv_transfer.plan.routes import HeadRoute
from pdmesh.kv_transfer.transport.ranges import Int64Array, Ranges, merged, page_ranges

KEYS = 0
"""The index of K among a layer's items. V, where it is stored, follows."""


class Runs(NamedTuple):
    """The runs of a page's first tile in one layer. Each array has an entry for each run."""

    source_offsets: Int64Array
    """Bytes from the start of the layer, in prefill's page."""
    destination_offsets: Int64Array
    """Bytes from the start of the layer, in decode's page."""
    lengths: Int64Array
    """The bytes in the run."""
    items: Int64Array
    """0 for a run of K and 1 for a run of V, since the two can order their tokens differently."""


@dataclass(frozen=True)
class DirectRoute:
    """A route, with how the rank at each of its ends stores the route's cache group."""

    route: HeadRoute
    source: Geometry
    """The prefill rank's geometry of that group alone."""
    destination: Geometry
    """The decode rank's geometry of that group alone."""

    @property
    def keeps_dtype(self) -> bool:
        return self.source.dtype is self.destination.dtype

    @property
    def moves_whole_pages(self) -> bool:
        """Whether a source page is, byte for byte, the destination page."""
        return (
            self.source.page_size == self.destination.page_size
            and self.source.layout is self.destination.layout
            and _group(self.source).num_heads == self.route.num_heads
            and _group(self.destination).num_heads == self.route.num_heads
        )

    @property
    def _tile_tokens(self) -> int:
        return math.gcd(self.source.page_size, self.destination.page_size)

    def ranges(self, chunk: Chunk) -> Ranges:
        region = self.route.group
        if self.moves_whole_pages:
            page_bytes = self.destination.page_bytes(_group(self.destination))
            return page_ranges(region, page_bytes, chunk.source_pages, chunk.destination_pages)
        runs = self.runs()
        tile_starts = np.arange(chunk.start, chunk.end, self._tile_tokens)
        source_pages = np.array(chunk.source_pages, np.int64)
        destination_pages = np.array(chunk.destination_pages, np.int64)
        remote = _repeat_runs(
            self.source, source_pages, tile_starts, runs.source_offsets, runs.items
        )
        local = _repeat_runs(
            self.destination, destination_pages, tile_starts, runs.destination_offsets, runs.items
        )
        lengths = np.broadcast_to(runs.lengths, remote.shape)
        return Ranges(region, region, *merged(remote.ravel(), local.ravel(), lengths.ravel()))

    def runs(self) -> Runs:
        group = _group(self.destination)
        if group.kind is GroupKind.STATE:
            return self._state_run()
        by_item = [self._item_runs(item) for item in range(len(group.stored_dims))]
        return Runs(*map(np.concatenate, zip(*by_item, strict=True)))

    def _state_run(self) -> Runs:
        """A state's heads are adjacent, and too long to be walked element by element."""
        head_bytes = _group(self.source).key_dim * self.source.dtype.element_bytes
        return Runs(
            source_offsets=np.array([self._first_head_on(self.source) * head_bytes]),
            destination_offsets=np.array([self._first_head_on(self.destination) * head_bytes]),
            lengths=np.array([self.route.num_heads * head_bytes]),
            items=np.array([KEYS]),
        )

    def _item_runs(self, item: int) -> Runs:
        """Sorts the elements of K or V by destination, and joins those adjacent on both sides."""
        source_elements = self._element_offsets(self.source, item)
        destination_elements = self._element_offsets(self.destination, item)
        order = destination_elements.argsort()
        element_lengths = np.full(len(order), self.source.dtype.element_bytes)
        source_offsets, destination_offsets, lengths = merged(
            source_elements[order], destination_elements[order], element_lengths
        )
        return Runs(source_offsets, destination_offsets, lengths, np.full(len(lengths), item))

    def _element_offsets(self, side: Geometry, item: int) -> Int64Array:
        """Returns the bytes from a layer's start to each element of the first tile's K or V.

        The order is [token, head, dim], flattened, so an index means the same on both sides.
        """
        group = _group(side)
        view = item_views(side, group)[item]
        elements = view.offsets(self._tile_tokens, self._first_head_on(side), self.route.num_heads)
        item_start = 0 if item == KEYS else side.item_bytes(group, group.key_dim)
        return item_start + elements.ravel() * side.dtype.element_bytes

    def _first_head_on(self, side: Geometry) -> int:
        """Returns the route's first head, counted among the heads that this side holds."""
        return self.route.first_head - _group(side).first_head


def _group(side: Geometry) -> CacheGroup:
    (group,) = side.groups
    return group


def _repeat_runs(
    side: Geometry,
    pages: Int64Array,
    tile_starts: Int64Array,
    run_offsets: Int64Array,
    run_items: Int64Array,
) -> Int64Array:
    """Returns the byte offset in one side's region of every run, as [tile, layer, run].

    `tile_starts` has each tile's first token, and `pages` begins with the first tile's page.
    """
    group = _group(side)
    page_bytes = side.page_bytes(group)
    page_indices, tokens_in_page = np.divmod(tile_starts, side.page_size)
    page_offsets = pages[page_indices - page_indices[:1]] * page_bytes  # [tile]
    layer_offsets = np.arange(0, page_bytes, page_bytes // group.num_layers)  # [layer]
    # These are the bytes from the first tile of a page to each tile, as [tile, K or V].
    by_item = [view.token_offsets(tokens_in_page) for view in item_views(side, group)]
    tile_offsets = np.stack(by_item, axis=1) * side.dtype.element_bytes
    within_layer = tile_offsets[:, run_items] + run_offsets  # [tile, run]
    offsets: Int64Array = (
        page_offsets[:, None, None] + layer_offsets[None, :, None] + within_layer[:, None, :]
    )
    return offsets
