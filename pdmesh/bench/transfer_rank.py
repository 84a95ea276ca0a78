"""A rank with a cache full of random bytes, and no model."""

import time
from collections import Counter

import numpy as np
import torch

from pdmesh.kernels.select import select_kernels
from pdmesh.kv.geometry import Geometry
from pdmesh.kv.pool import KvPool
from pdmesh.kv.ranges import one_range
from pdmesh.transport.base import Link, Wiring
from pdmesh.v1.transport_pb2 import TransportEndpoint
from pdmesh.worker.mover import Mover


class TransferRank:
    def __init__(self, rank: int, geometry: Geometry, num_pages: int, wiring: Wiring) -> None:
        torch.set_num_threads(1)
        cpu = torch.device("cpu")
        kernels = select_kernels("attention_backend", "auto", cpu, torch.float32, 1, Counter())
        self.pool = KvPool(geometry, [num_pages], cpu)
        words = self.pool.regions[0].numpy().view(np.uint64)
        for part in np.array_split(words, len(words) // 2**20 + 1):
            part[:] = np.random.default_rng().bit_generator.random_raw(len(part))
        self.mover = Mover(rank, kernels, self.pool, wiring, Counter())
        self._links: dict[bytes, Link] = {}

    def time_one_block(self, peer: TransportEndpoint, num_bytes: int) -> float:
        """Seconds to read the start of the peer's pool into this one's, as one range."""
        if peer.metadata not in self._links:
            self._links[peer.metadata] = self.mover.transports.first([peer.transport]).link(peer)
        started = time.perf_counter()
        self._links[peer.metadata].read([one_range(0, 0, 0, 0, num_bytes)]).result()
        return time.perf_counter() - started
