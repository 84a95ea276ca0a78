"""Tensor parallelism: a rank's part of a layer, and the sum over ranks."""

import os
import sys
from dataclasses import dataclass

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class TensorParallel:
    rank: int = 0
    size: int = 1

    def join(self, meeting_file: str, device: torch.device) -> None:
        """Waits for the other ranks, which are on this host."""
        if self.size > 1:
            for library in ("GLOO", "NCCL"):
                loopback = "lo" if sys.platform == "linux" else "lo0"
                os.environ.setdefault(f"{library}_SOCKET_IFNAME", loopback)
            backend = "nccl" if device.type == "cuda" else "gloo"
            distributed.init_process_group(
                backend, f"file://{meeting_file}", rank=self.rank, world_size=self.size
            )

    def part(self, count: int) -> range:
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def sum(self, x: Tensor) -> Tensor:
        if self.size == 1:
            return x
        if not x.is_cpu:
            distributed.all_reduce(x)
            return x
        # An all-reduce sums in an order that depends on the batch. This sums in rank order.
        parts = [torch.empty_like(x) for _ in range(self.size)]
        distributed.all_gather(parts, x)
        for part in parts[1:]:
            parts[0] += part
        return parts[0]
