"""One rank of a worker: its shard of the model, its KV cache and its transfer agent."""

import gc
import logging
from collections import Counter
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch.distributed import FileStore, PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from pdmesh.config.roles import with_role
from pdmesh.config.settings import DecodeSettings, WorkerSettings
from pdmesh.engine import build
from pdmesh.engine.executor.step_changes import StepDecoder
from pdmesh.engine.executor.thread_device import use_on_every_thread
from pdmesh.engine.runner.graphs import CudaCapture, GraphRunner, graph_obstacle
from pdmesh.engine.runner.model_runner import ModelRunner
from pdmesh.engine.runner.profiler import Profiler
from pdmesh.engine.runner.warm_up import WarmUp
from pdmesh.engine.scheduler.limits import SchedulerLimits
from pdmesh.engine.scheduler.steps import ModelInput, SequenceOutput
from pdmesh.engine.sizing.memory import DeviceMemory, host_memory, return_freed_memory
from pdmesh.kv.geometry import Geometry
from pdmesh.kv.memory import KvMemory
from pdmesh.kv_transfer.agent import TransferAgent
from pdmesh.kv_transfer.pages import OwnPages
from pdmesh.kv_transfer.transport.base import TransportConfig
from pdmesh.models.loader import load_model
from pdmesh.models.select import AnySpec
from pdmesh.rpc.addresses import address_facing, interface_of
from pdmesh.rpc.options import listen
from pdmesh.telemetry.logs import with_progress

log = logging.getLogger(__name__)

Rendezvous = str | tuple[str, int]
"""Where ranks find each other: a folder on one node, or a TCP store's host and port."""


@dataclass(frozen=True)
class LoadRequest:
    folder: Path
    spec: AnySpec
    geometries: tuple[Geometry, ...]
    """There is one for each rank of a replica."""
    context_length: int
    rendezvous: Rendezvous


class RankWorker:
    """Its methods block, and run on the rank's threads. `load` and `open_kv_cache` come first."""

    def __init__(self, settings: WorkerSettings, index: int) -> None:
        """`index` counts through all the worker's ranks, replica by replica."""
        self._settings = settings
        self._index = index
        self.fallbacks: Counter[str] = Counter()
        self.kernels, self._attention = build.choose_kernels(settings, index, self.fallbacks)
        use_on_every_thread(self.kernels.device)
        self._steps = StepDecoder()
        self._profiler = None
        if settings.profile_steps:
            self._profiler = Profiler(settings, index, self.kernels.device)

    def memory(self) -> DeviceMemory:
        if self.kernels.device.type == "cuda":
            free, total = torch.cuda.mem_get_info(self.kernels.device)
            return DeviceMemory(total, free)
        return host_memory(max(self._settings.host_ranks or 1, self._settings.ranks_on_a_node))

    def open_rendezvous(self, other_host: str) -> tuple[str, int]:
        """On rank 0, starts the store through which ranks on several nodes find each other.

        It has no authentication, so it listens only on the address that faces `other_host`.
        """
        host = address_facing(other_host)
        listener = listen(host, 0)  # torch's own socket would listen on every interface.
        port = listener.getsockname()[1]
        self._store = TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    def load(self, request: LoadRequest) -> int:
        """Loads this rank's shard of the model, and returns the bytes that its weights take."""
        settings = self._settings
        parallel = build.choose_parallel(settings, request.spec, self._index)
        if parallel.world_size > 1:
            store = _join_store(request.rendezvous, group=self._index // parallel.world_size)
            parallel.join(store, self.kernels.device, _interface_to(request.rendezvous))
        self._model = load_model(
            request.folder,
            request.spec,
            self.kernels,
            self._attention,
            parallel,
            request.context_length,
            weight_dtype=settings.weight_dtype,
            drafts=isinstance(settings, DecodeSettings),
            progress=_log_progress if self._index == 0 else iter,
        )
        self._request = request
        return_freed_memory()
        torch.cuda.empty_cache()  # What loading has freed would otherwise count as used.
        return self.kernels.weight_bytes

    def open_kv_cache(self, pool_pages: tuple[int, ...], config: TransportConfig) -> list[str]:
        """Allocates the KV cache and registers it. Returns the transports that may work."""
        rank = self._model.parallel.rank
        geometry = self._request.geometries[rank]
        memory = KvMemory(geometry, pool_pages, self.kernels.device, self._model.kv_scales)
        memory.warm_up()
        self._memory = memory
        self._runner = ModelRunner(self._model, memory, self._make_graphs(self._settings))
        config = replace(config, network=config.network.for_rank(self._settings, self._index))
        pages = OwnPages(memory, self.kernels.copy_tokens)
        self.agent = TransferAgent(rank, pages, config, self.fallbacks)
        gc.freeze()  # A full collection would walk all of torch's objects, and stall a step.
        return self.agent.transports.names

    def warm_up(self, limits: SchedulerLimits) -> None:
        """Compiles every kernel that a step within these limits can need."""
        settings = self._settings
        request = self._request
        drafts = isinstance(settings, DecodeSettings) and settings.speculative_algorithm == "nextn"
        geometry = self._memory.geometry
        vocab_size = request.spec.vocab_size
        WarmUp(geometry, limits, request.context_length, vocab_size, drafts).run(self._runner)

    def take_role(self, role: str, role_settings: str) -> None:
        """A rank that started as prefill captures its graphs when it first turns to decoding."""
        settings = with_role(self._settings, role, role_settings)
        self._runner.graphs = self._runner.graphs or self._make_graphs(settings)

    def step(self, model_input: ModelInput) -> list[SequenceOutput]:
        with self._profiler.step() if self._profiler else nullcontext():
            return self._runner.run(model_input)

    def step_from_changes(self, changes: bytes) -> list[SequenceOutput]:
        """Steps a rank in another process. Only a replica's first rank sends its outputs back."""
        outputs = self.step(self._steps.decode(changes))
        return outputs if self._model.parallel.rank == 0 else []

    def _make_graphs(self, settings: WorkerSettings) -> GraphRunner | None:
        memory = self._memory
        request = self._request
        if not (isinstance(settings, DecodeSettings) and settings.cuda_graphs):
            return None
        if self.kernels.device.type != "cuda":
            # With an explicit --device cpu, the recipe rules have already warned.
            if "cuda_graphs" in settings.model_fields_set and settings.device != "cpu":
                log.warning("--cuda-graphs does nothing without --device cuda")
            return None
        attention = self._attention.decode
        if obstacle := graph_obstacle(request.spec, self.kernels, attention):
            log.info("not using CUDA graphs: %s", obstacle)
            return None
        return GraphRunner(
            self._model,
            attention,
            memory,
            CudaCapture(),
            settings.per_replica(settings.max_running_requests),
            request.context_length,
            settings.max_draft_tokens,
        )


def _join_store(rendezvous: Rendezvous, group: int) -> Store:
    """Each group of ranks that step together has a store of its own."""
    if isinstance(rendezvous, str):
        return FileStore(f"{rendezvous}/{group}")
    return PrefixStore(str(group), TCPStore(*rendezvous))


def _interface_to(rendezvous: Rendezvous) -> str | None:
    """Returns the network interface that faces the first node, if there are several nodes."""
    return None if isinstance(rendezvous, str) else interface_of(address_facing(*rendezvous))


def _log_progress(layers: range) -> Iterable[int]:
    return with_progress(layers, log, "loading layers")
