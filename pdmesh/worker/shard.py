"""One rank of a worker: its part of the model and of the cache."""

import gc
import logging
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch.distributed import FileStore, PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from pdmesh.checkpoint.files import locate
from pdmesh.config.settings import DecodeSettings, WorkerSettings
from pdmesh.config.values import in_turn
from pdmesh.engine import build
from pdmesh.engine.grammars import Grammars
from pdmesh.engine.graphs import CudaCapture, Graphs, graph_obstacle
from pdmesh.engine.memory import Memory, host_memory, return_freed_memory
from pdmesh.engine.profiler import Profiler
from pdmesh.engine.runner import Runner
from pdmesh.engine.steps import Batch, Outcome
from pdmesh.kv.geometry import Geometry
from pdmesh.kv.pool import KvPool
from pdmesh.models.decoder import Decoder
from pdmesh.models.parts import Parts
from pdmesh.models.spec import ModelSpec
from pdmesh.models.weights import Weights
from pdmesh.rpc.addresses import interface_of
from pdmesh.telemetry.logs import with_progress
from pdmesh.transport.base import Wiring
from pdmesh.worker.mover import Mover

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assignment:
    folder: Path
    spec: ModelSpec
    geometries: tuple[Geometry, ...]
    context_length: int
    meeting: str | tuple[str, int]
    """Where the ranks that step together find each other: a folder, or across nodes a store."""


class Shard:
    def __init__(self, settings: WorkerSettings, index: int, fallbacks: Counter[str]) -> None:
        """`index` counts through all the worker's ranks, replica by replica."""
        self._settings = settings
        self._index = index
        self._fallbacks = fallbacks
        self.kernels, self._attention = build.choose_kernels(settings, index, fallbacks)
        self._is_remote = index >= settings.ranks_on_a_node
        self._profiler = (
            Profiler(settings, index, self.kernels.device) if settings.profile_steps else None
        )

    def memory(self) -> Memory:
        device, settings = self.kernels.device, self._settings
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            return Memory(total, free)
        return host_memory(max(settings.host_ranks or 1, settings.ranks_on_a_node))

    def open_meeting(self) -> tuple[str, int]:
        host = self._settings.advertise_host or self._settings.host
        self._meeting = TCPStore(host, 0, is_master=True, wait_for_workers=False)
        return host, self._meeting.port

    @staticmethod
    def _store(meeting: str | tuple[str, int], team: str) -> Store:
        if isinstance(meeting, str):
            return FileStore(f"{meeting}/{team}")
        return PrefixStore(team, TCPStore(*meeting))

    def load(self, assignment: Assignment) -> int:
        """Loads its part of the model, and returns the bytes that this takes."""
        settings, spec = self._settings, assignment.spec
        parallel = build.choose_parallel(settings, spec, self._index)
        self._select_device()
        if parallel.world_size > 1:
            store = self._store(assignment.meeting, str(self._index // parallel.world_size))
            interface = interface_of(settings.host) if settings.num_nodes > 1 else None
            parallel.join(store, self.kernels.device, interface)
        folder = locate(settings.model, weights=True) if self._is_remote else assignment.folder
        self._geometry = assignment.geometries[parallel.rank]
        weights = Weights(folder, spec.scale_block)
        in_int8 = settings.weight_dtype == "int8"
        self._model = Decoder(
            Parts(spec, weights, self.kernels, parallel, assignment.context_length, in_int8),
            self._attention,
            drafts=isinstance(settings, DecodeSettings),
            progress=iter if self._index else lambda x: with_progress(x, log, "loading layers"),
        )
        self._assignment = assignment
        self.grammars = Grammars(folder, spec.config.vocab_size)
        return_freed_memory()
        return self.kernels.weight_bytes

    def open(self, pool_pages: tuple[int, ...], wiring: Wiring) -> list[str]:
        """Makes the pool and offers it. Returns the transports that may work."""
        self._select_device()
        pool = KvPool(self._geometry, pool_pages, self.kernels.device, self._model.kv_scales)
        self.prefault = pool.prefault
        self._runner = Runner(self._model, pool, self.grammars, self._graphs(pool))
        network = replace(
            wiring.network,
            rdma_device=in_turn(self._settings.rdma_devices, self._index),
            rdma_gid_index=in_turn(self._settings.rdma_gid_index, self._index),
        )
        if self._is_remote:
            network = replace(network, host=self._settings.host, advertise_host=self._settings.host)
        wiring = replace(wiring, network=network)
        self.mover = Mover(self._model.parallel.rank, self.kernels, pool, wiring, self._fallbacks)
        gc.freeze()  # A full collection would walk all of torch's objects, and stall a step.
        return self.mover.transports.names

    def _graphs(self, pool: KvPool) -> Graphs | None:
        settings, assignment = self._settings, self._assignment
        if not (isinstance(settings, DecodeSettings) and settings.cuda_graphs):
            return None
        if self.kernels.device.type != "cuda":
            if "cuda_graphs" in settings.model_fields_set:
                log.warning("--cuda-graphs does nothing without --device cuda")
            return None
        if obstacle := graph_obstacle(assignment.spec, self._attention.decode):
            log.info("not using CUDA graphs: %s", obstacle)
            return None
        limits = settings.per_replica(settings.max_running_requests), assignment.context_length
        return Graphs(self._model, self._attention.decode, pool, CudaCapture(), *limits)

    def step(self, batch: Batch) -> list[Outcome]:
        self._select_device()
        with self._profiler.step() if self._profiler else nullcontext():
            return self._runner.run(batch)

    def _select_device(self) -> None:
        if self.kernels.device.type == "cuda":
            torch.cuda.set_device(self.kernels.device)  # It holds for one thread.
