"""Which shard of a layer a rank holds, and the collectives between ranks.

Attention and dense MLPs are split within a replica. Experts are split over the world: all the
ranks that step together, which with data-parallel attention are those of several replicas.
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


def shard_range(count: int, index: int, num_shards: int) -> range:
    return range(count * index // num_shards, count * (index + 1) // num_shards)


@dataclass
class Parallel:
    rank: int = 0
    """The tensor-parallel rank, within this replica."""
    size: int = 1
    """The number of ranks in a replica."""
    replica: int = 0
    """This replica's index among those that share their experts."""
    num_replicas: int = 1
    """The number of replicas that share their experts."""
    expert_parallel_size: int = 1
    """The experts are dealt into this many sets. An expert is split over the ranks of its set."""
    _replica_group: distributed.ProcessGroup | None = field(default=None, init=False)
    _device: torch.device | None = field(default=None, init=False)

    @property
    def world_rank(self) -> int:
        return self.replica * self.size + self.rank

    @property
    def world_size(self) -> int:
        return self.num_replicas * self.size

    def join(self, store: Store, device: torch.device, interface: str | None) -> None:
        """Waits for the other ranks. Without a network interface they are all on this host."""
        self._device = device
        loopback = "lo" if sys.platform == "linux" else "lo0"
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", interface or loopback)
        backend = "nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(
            backend, store=store, rank=self.world_rank, world_size=self.world_size
        )
        if self.num_replicas > 1 and self.size > 1:
            self._replica_group, _ = distributed.new_subgroups(self.size)  # type: ignore[no-untyped-call]

    def shard(self, count: int) -> range:
        return shard_range(count, self.rank, self.size)

    def heads(self, count: int) -> range:
        return heads_on_rank(count, self.rank, self.size)

    def sum(self, x: Tensor) -> Tensor:
        """Gives each of the replica's ranks the sum of x over them all."""
        if self.size == 1 or not len(x):
            return x
        if not x.is_cpu:
            distributed.all_reduce(x, group=self._replica_group)
            return x
        # An all-reduce sums in an order that depends on the batch. This sums in rank order.
        by_rank = [torch.empty_like(x) for _ in range(self.size)]
        distributed.all_gather(by_rank, x, self._replica_group)
        return reduce(Tensor.add_, by_rank)

    def gather_columns(self, x: Tensor, num_columns: int) -> Tensor | None:
        """Joins the ranks' shards of the columns on rank 0. The other ranks get None."""
        if self.size == 1:
            return x
        widest = -(-num_columns // self.size)
        padded = torch.nn.functional.pad(x, (0, widest - x.shape[1]))
        if self.rank != 0:
            distributed.gather(padded, None, group=self._replica_group, group_dst=0)
            return None
        by_rank = [torch.empty_like(padded) for _ in range(self.size)]
        distributed.gather(padded, by_rank, group=self._replica_group, group_dst=0)
        shards = []
        for rank, columns in enumerate(by_rank):
            width = len(shard_range(num_columns, rank, self.size))
            shards.append(columns[:, :width])
        return torch.cat(shards, 1)

    def broadcast(self, x: Tensor) -> Tensor:
        """Overwrites x with rank 0's x on the replica's other ranks, and returns it."""
        if self.size > 1 and x.numel():
            distributed.broadcast(x, group=self._replica_group, group_src=0)
        return x

    def rows_by_replica(self, num_rows: int) -> list[int]:
        """Exchanges the number of rows in each replica's batch."""
        counts = torch.zeros(self.num_replicas, dtype=torch.int64, device=self._device)
        counts[self.replica] = num_rows if self.rank == 0 else 0
        distributed.all_reduce(counts)
        return list(counts.tolist())

    def gather_rows(self, x: Tensor, row_counts: Sequence[int]) -> Tensor:
        """Returns every replica's rows, each from that replica's rank with this rank's number."""
        incoming = [0] * self.world_size
        outgoing = [0] * self.world_size
        for replica, count in enumerate(row_counts):
            peer = replica * self.size + self.rank
            incoming[peer] = count
            outgoing[peer] = len(x)
        out = x.new_empty((sum(row_counts), x.shape[1]))
        distributed.all_to_all_single(out, x.repeat(len(row_counts), 1), incoming, outgoing)
        return out

    def reduce_scatter_rows(self, x: Tensor, row_counts: Sequence[int]) -> Tensor:
        """Sums x over the world in rank order, and returns this replica's rows of the sum."""
        outgoing = []
        for replica_rows in x.split_with_sizes(row_counts):
            outgoing += [replica_rows] * self.size
        num_own_rows = row_counts[self.replica]
        by_rank = x.new_empty((self.world_size, num_own_rows, x.shape[1]))
        distributed.all_to_all_single(
            by_rank.flatten(0, 1),
            torch.cat(outgoing),
            [num_own_rows] * self.world_size,
            [len(rows) for rows in outgoing],
        )
        return reduce(Tensor.add_, by_rank.unbind())
