"""A rank's part of a layer, and what ranks exchange.

Attention and dense MLPs are split within a replica. Experts are split over all the ranks that
step together, which with data-parallel attention are those of several replicas.
"""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce

import torch
from torch import Tensor, distributed
from torch.distributed import Store  # type: ignore[attr-defined]

from pdmesh.kv.geometry import heads_on_rank


def part(count: int, index: int, num_parts: int) -> range:
    return range(count * index // num_parts, count * (index + 1) // num_parts)


@dataclass
class Parallel:
    rank: int = 0
    size: int = 1
    """These two are within its replica."""
    replica: int = 0
    num_replicas: int = 1
    """Of those that share their experts."""
    expert_parts: int = 1
    """The experts are dealt into this many sets, and each is split over the ranks of its set."""
    _group: distributed.ProcessGroup | None = field(default=None, init=False)
    _device: torch.device | None = field(default=None, init=False)

    @property
    def world_rank(self) -> int:
        return self.replica * self.size + self.rank

    @property
    def world_size(self) -> int:
        return self.num_replicas * self.size

    def join(self, store: Store, device: torch.device, interface: str | None) -> None:
        """Waits for the other ranks. Without an interface they are all on this host."""
        self._device = device
        for library in ("GLOO", "NCCL"):
            loopback = "lo" if sys.platform == "linux" else "lo0"
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", interface or loopback)
        backend = "nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(
            backend, store=store, rank=self.world_rank, world_size=self.world_size
        )
        if self.num_replicas > 1 and self.size > 1:
            self._group, _ = distributed.new_subgroups(self.size)  # type: ignore[no-untyped-call]

    def part(self, count: int) -> range:
        return part(count, self.rank, self.size)

    def heads(self, count: int) -> range:
        return heads_on_rank(count, self.rank, self.size)

    def sum(self, x: Tensor) -> Tensor:
        """Over the replica's ranks."""
        if self.size == 1 or not len(x):
            return x
        if not x.is_cpu:
            distributed.all_reduce(x, group=self._group)
            return x
        # An all-reduce sums in an order that depends on the batch. This sums in rank order.
        parts = [torch.empty_like(x) for _ in range(self.size)]
        distributed.all_gather(parts, x, self._group)
        return reduce(Tensor.add_, parts)

    def gather_columns(self, x: Tensor, count: int) -> Tensor | None:
        """Gives the first rank all `count` columns, of which each has its `part`."""
        if self.size == 1:
            return x
        padded = torch.nn.functional.pad(x, (0, -(-count // self.size) - x.shape[1]))
        parts = None if self.rank else [torch.empty_like(padded) for _ in range(self.size)]
        distributed.gather(padded, parts, group=self._group, group_dst=0)
        widths = (len(part(count, rank, self.size)) for rank in range(self.size))
        return (
            torch.cat([p[:, :n] for p, n in zip(parts, widths, strict=True)], 1) if parts else None
        )

    def broadcast(self, x: Tensor) -> Tensor:
        """The first rank's, in place of the others'."""
        if self.size > 1 and x.numel():
            distributed.broadcast(x, group=self._group, group_src=0)
        return x

    def rows_by_replica(self, rows: int) -> list[int]:
        counts = torch.zeros(self.num_replicas, dtype=torch.int64, device=self._device)
        counts[self.replica] = 0 if self.rank else rows
        distributed.all_reduce(counts)
        return list(counts.tolist())

    def gather_rows(self, x: Tensor, rows: Sequence[int]) -> Tensor:
        """Every replica's rows. Each rank gets them from those in its own place."""
        places = [(count, rank == self.rank) for count in rows for rank in range(self.size)]
        incoming = [count * is_alike for count, is_alike in places]
        outgoing = [len(x) * is_alike for _, is_alike in places]
        out = x.new_empty((sum(rows), x.shape[1]))
        distributed.all_to_all_single(out, x.repeat(len(rows), 1), incoming, outgoing)
        return out

    def sum_own_rows(self, x: Tensor, rows: Sequence[int]) -> Tensor:
        """This replica's rows of the sum, in rank order, of every rank's x."""
        outgoing = [own for own in x.split_with_sizes(rows) for _ in range(self.size)]
        out = x.new_empty((self.world_size, rows[self.replica], x.shape[1]))
        incoming = [rows[self.replica]] * self.world_size
        distributed.all_to_all_single(
            out.flatten(0, 1), torch.cat(outgoing), incoming, list(map(len, outgoing))
        )
        return reduce(Tensor.add_, out.unbind())
