"""The byte ranges that a transport reads."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Column = NDArray[np.int64]


@dataclass(frozen=True)
class Ranges:
    """Copies from one remote region to one local region. Offsets are from each region's start."""

    remote_region: int
    local_region: int
    remote_offsets: Column
    local_offsets: Column
    lengths: Column

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def num_bytes(self) -> int:
        return int(self.lengths.sum())


def one_range(
    remote_region: int, local_region: int, remote_offset: int, local_offset: int, length: int
) -> Ranges:
    columns = np.array([[remote_offset], [local_offset], [length]])
    return Ranges(remote_region, local_region, *columns)


def merged(remote: Column, local: Column, lengths: Column) -> tuple[Column, Column, Column]:
    """Joins each range to the one before it where it follows that on both sides."""
    continues = np.zeros(len(remote), dtype=bool)
    continues[1:] = (np.diff(remote) == lengths[:-1]) & (np.diff(local) == lengths[:-1])
    starts = np.flatnonzero(~continues)
    return remote[starts], local[starts], np.add.reduceat(lengths, starts)


def page_ranges(
    region: int, page_bytes: int, source: Sequence[int], destination: Sequence[int]
) -> Ranges:
    """Copies page source[i] to page destination[i]."""
    remote, local = np.array([source, destination], dtype=np.int64) * page_bytes
    return Ranges(region, region, *merged(remote, local, np.full(len(remote), page_bytes)))
