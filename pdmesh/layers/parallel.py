"""Which shard of a layer a rank holds, and the collectives between ranks.

Attention and dense MLPs are split within a replica. Experts are split over the world: all the
ranks that step together, which with data-parallel attention are those of several replicas. A rank's
*counterparts* are the ranks with its own number in each of those replicas, itself included.
"""

import os
import sys
from dataclasses import dataclass, field
from functools import reduce

import torch
from torch import Tensor, distributed
from torch.distributed import Store  # type: ignore[attr-defined]

from pdmesh.kv.geometry import heads_on_rank

# torch has renamed these two, and warns of the old names.
_all_gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)
_reduce_scatter = getattr(distributed, "reduce_scatter_single", distributed.reduce_scatter_tensor)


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
    _counterpart_group: distributed.ProcessGroup | None = field(default=None, init=False)

    @property
    def world_rank(self) -> int:
        return self.replica * self.size + self.rank

    @property
    def world_size(self) -> int:
        return self.num_replicas * self.size

    @property
    def ranks_per_expert(self) -> int:
        return self.world_size // self.expert_parallel_size

    def expert_ids(self, num_experts: int, replica: int) -> range:
        """Returns the experts of this rank's counterpart in that replica, whole or in part."""
        expert_set = (replica * self.size + self.rank) // self.ranks_per_expert
        return shard_range(num_experts, expert_set, self.expert_parallel_size)

    def join(self, store: Store, device: torch.device, interface: str | None) -> None:
        """Waits for the other ranks. Without a network interface they are all on this host."""
        loopback = "lo" if sys.platform == "linux" else "lo0"
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", interface or loopback)
        backend = "nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(
            backend, store=store, rank=self.world_rank, world_size=self.world_size
        )
        if self.num_replicas > 1 and self.size > 1:
            self._replica_group, _ = distributed.new_subgroups(self.size)  # type: ignore[no-untyped-call]
            groups = [list(range(rank, self.world_size, self.size)) for rank in range(self.size)]
            self._counterpart_group, _ = distributed.new_subgroups_by_enumeration(groups)  # type: ignore[no-untyped-call]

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

    # The remaining collectives are among a rank's counterparts.

    def exchange_counts(self, outgoing: Tensor) -> tuple[list[int], list[int]]:
        """Takes the row count for each counterpart. Returns those, and the count from each."""
        counts = outgoing.repeat(2, 1)
        distributed.all_to_all_single(counts[1], counts[0], group=self._counterpart_group)
        sent, received = counts.tolist()
        return sent, received

    def exchange_rows(self, x: Tensor, outgoing: list[int], incoming: list[int]) -> Tensor:
        """Deals the rows of x to the counterparts in order, and returns those that it gets."""
        out = x.new_empty((sum(incoming), x.shape[1]))
        distributed.all_to_all_single(out, x, incoming, outgoing, self._counterpart_group)
        return out

    def gather_rows(self, x: Tensor) -> Tensor:
        """Returns the rows of all counterparts, which have equally many."""
        out = x.new_empty((self.num_replicas * len(x), x.shape[1]))
        _all_gather(out, x, self._counterpart_group)
        return out

    def reduce_scatter_rows(self, x: Tensor) -> Tensor:
        """Sums gathered rows over the counterparts, and returns this rank's own rows of the sum."""
        out = x.new_empty((len(x) // self.num_replicas, x.shape[1]))
        _reduce_scatter(out, x, group=self._counterpart_group)
        return out
