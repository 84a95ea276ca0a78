"""A rank that has a KV cache full of random bytes, and no model."""

import time
from collections import Counter

import numpy as np
import torch

from pdmesh.kernels.cpu.precision import FLOAT32
from pdmesh.kernels.select import select_kernels
from pdmesh.kv.geometry import Geometry
from pdmesh.kv.memory import KvMemory
from pdmesh.kv_transfer.agent import TransferAgent
from pdmesh.kv_transfer.pages import OwnPages
from pdmesh.kv_transfer.transport.base import Link, TransportConfig
from pdmesh.kv_transfer.transport.ranges import one_range
from pdmesh.v1.transport_pb2 import TransportEndpoint

WORDS_AT_ONCE = 1 << 20


class RandomKvRank:
    device = "cpu"
    backend = "auto"

    def __init__(
        self, rank: int, geometry: Geometry, num_pages: int, config: TransportConfig
    ) -> None:
        torch.set_num_threads(1)
        device = torch.device(self.device)
        kernels = select_kernels("attention_backend", self.backend, device, FLOAT32, 1, Counter())
        self.memory = KvMemory(geometry, [num_pages], device)
        for part in torch.split(self.memory.regions[0].view(torch.int64), WORDS_AT_ONCE):
            words = np.random.default_rng().bit_generator.random_raw(len(part))
            part.copy_(torch.from_numpy(words.view(np.int64)))
        self.agent = TransferAgent(
            rank, OwnPages(self.memory, kernels.copy_tokens), config, Counter()
        )
        self._links: dict[bytes, Link] = {}

    def time_one_block(self, peer: TransportEndpoint, num_bytes: int) -> float:
        """Returns the seconds taken to read the start of the peer's cache, as one range."""
        if peer.metadata not in self._links:
            self._links[peer.metadata] = self.agent.transports.start_first([peer.transport]).link(
                peer
            )
        started = time.perf_counter()
        self._links[peer.metadata].read([one_range(0, 0, 0, 0, num_bytes)]).result()
        return time.perf_counter() - started
