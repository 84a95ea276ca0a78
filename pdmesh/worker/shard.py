"""One rank of a worker: its part of the model and of the cache."""

import gc
import logging
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from pdmesh.config.settings import WorkerSettings
from pdmesh.config.values import in_turn
from pdmesh.engine import build
from pdmesh.engine.runner import Runner
from pdmesh.engine.sequence import Batch
from pdmesh.kv.geometry import Geometry
from pdmesh.kv.pool import KvPool
from pdmesh.models.decoder import Decoder
from pdmesh.models.parallel import TensorParallel
from pdmesh.models.spec import DecoderSpec
from pdmesh.models.weights import Weights
from pdmesh.telemetry.logs import with_progress
from pdmesh.transport.base import Wiring
from pdmesh.v1.sampling_pb2 import Token
from pdmesh.worker.mover import Mover

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assignment:
    folder: Path
    spec: DecoderSpec
    geometries: tuple[Geometry, ...]
    context_length: int
    meeting_folder: str
    """Where the ranks of each replica find each other."""


class Shard:
    def __init__(self, settings: WorkerSettings, index: int, fallbacks: Counter[str]) -> None:
        """`index` counts through all the worker's ranks, replica by replica."""
        self._settings = settings
        self._index = index
        self._fallbacks = fallbacks
        self._replica, rank = divmod(index, settings.ranks_per_replica)
        self._tp = TensorParallel(rank, settings.ranks_per_replica)
        self.kernels, self._attention = build.choose_kernels(settings, index, fallbacks)

    def load(self, assignment: Assignment) -> int:
        """Loads the model, and returns the bytes that are left for this rank's pool."""
        device = self.kernels.device
        self._select_device()
        self._tp.join(f"{assignment.meeting_folder}/{self._replica}", device)
        self._geometry = assignment.geometries[self._tp.rank]
        self._model = Decoder(
            assignment.spec,
            Weights(assignment.folder),
            self.kernels,
            assignment.context_length,
            self._tp,
            self._attention,
            iter if self._index else lambda layers: with_progress(layers, log, "loading layers"),
        )
        return build.free_bytes(device, self._settings.num_ranks)

    def open(self, num_pages: int, wiring: Wiring) -> list[str]:
        """Makes the pool and offers it. Returns the transports that may work."""
        self._select_device()
        pool = KvPool(self._geometry, num_pages, self.kernels.device, self._model.kv_scales)
        self._runner = Runner(self._model, pool)
        network = replace(
            wiring.network,
            rdma_device=in_turn(self._settings.rdma_devices, self._index),
            rdma_gid_index=in_turn(self._settings.rdma_gid_index, self._index),
        )
        wiring = replace(wiring, network=network)
        self.mover = Mover(self._tp.rank, self.kernels, pool, wiring, self._fallbacks)
        gc.freeze()  # A full collection would walk all of torch's objects, and stall a step.
        return self.mover.transports.names

    def step(self, batch: Batch) -> list[Token]:
        self._select_device()
        return self._runner.run(batch)

    def _select_device(self) -> None:
        if self.kernels.device.type == "cuda":
            torch.cuda.set_device(self.kernels.device)  # It holds for one thread.
