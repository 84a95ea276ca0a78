"""The byte ranges that a transport reads."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Int64Array = NDArray[np.int64]


@dataclass(frozen=True)
class Ranges:
    """Copies from one remote region to one local region.

    Range i is lengths[i] bytes, from remote_offsets[i] to local_offsets[i]. An offset counts bytes
    from the start of its region.
    """

    remote_region: int
    local_region: int
    remote_offsets: Int64Array
    local_offsets: Int64Array
    lengths: Int64Array

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def num_bytes(self) -> int:
        return int(self.lengths.sum())


def one_range(
    remote_region: int, local_region: int, remote_offset: int, local_offset: int, length: int
) -> Ranges:
    return Ranges(
        remote_region,
        local_region,
        remote_offsets=np.array([remote_offset]),
        local_offsets=np.array([local_offset]),
        lengths=np.array([length]),
    )


def merged(
    remote: Int64Array, local: Int64Array, lengths: Int64Array
) -> tuple[Int64Array, Int64Array, Int64Array]:
    """Joins neighbouring ranges wherever they are adjacent on both sides."""
    continues = np.zeros(len(remote), dtype=bool)
    continues[1:] = (np.diff(remote) == lengths[:-1]) & (np.diff(local) == lengths[:-1])
    starts = np.flatnonzero(~continues)
    return remote[starts], local[starts], np.add.reduceat(lengths, starts)


def page_ranges(
    region: int, page_bytes: int, source: Sequence[int], destination: Sequence[int]
) -> Ranges:
    """Returns the ranges that copy page source[i] to page destination[i]."""
    remote, local = np.array([source, destination], dtype=np.int64) * page_bytes
    return Ranges(region, region, *merged(remote, local, np.full(len(remote), page_bytes)))
