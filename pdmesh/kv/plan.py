"""Turns page tables into the byte ranges that a transport reads."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pdmesh.kv.allocator import PageTable
from pdmesh.kv.geometry import Geometry


@dataclass(frozen=True)
class Ranges:
    """Copies from one remote region to one local region. Offsets are from each region's start."""

    remote_region: int
    local_region: int
    remote_offsets: NDArray[np.int64]
    local_offsets: NDArray[np.int64]
    lengths: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def num_bytes(self) -> int:
        return int(self.lengths.sum())


def page_ranges(
    region: int, page_bytes: int, source: Sequence[int], destination: Sequence[int]
) -> Ranges:
    """Copies source[i] to destination[i], merging pages that are consecutive on both sides."""
    remote, local = np.array([source, destination], dtype=np.int64)
    continues = np.zeros(len(remote), dtype=bool)
    continues[1:] = (np.diff(remote) == 1) & (np.diff(local) == 1)
    starts = np.flatnonzero(~continues)
    lengths = np.diff(starts, append=len(remote))
    return Ranges(
        region,
        region,
        remote[starts] * page_bytes,
        local[starts] * page_bytes,
        lengths * page_bytes,
    )


def plan_direct(geometry: Geometry, source: PageTable, destination: PageTable) -> list[Ranges]:
    """Pool to pool, between two workers of the same geometry."""
    groups = zip(geometry.groups, source, destination, strict=True)
    return [
        page_ranges(index, geometry.page_bytes(group), remote, local)
        for index, (group, remote, local) in enumerate(groups)
    ]
