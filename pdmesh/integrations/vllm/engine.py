"""A running vLLM as a worker's `Engine`."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, NoReturn

import vllm

from pdmesh.checkpoint.files import read_config
from pdmesh.checkpoint.fingerprint import fingerprint
from pdmesh.config.settings import DecodeSettings, WorkerSettings
from pdmesh.engine.interface import EngineContext, LoadedModel
from pdmesh.integrations.vllm import support
from pdmesh.integrations.vllm.admission import Admission, AdmissionLimits
from pdmesh.integrations.vllm.client import ReplicaClient
from pdmesh.integrations.vllm.processes import ReplicaProcesses
from pdmesh.integrations.vllm.replica import VllmReplica
from pdmesh.kv.views import dtype_name
from pdmesh.kv_transfer.replica import TransferReplica
from pdmesh.kv_transfer.staging import StagingAllocator
from pdmesh.kv_transfer.transport.available import offered_by_all
from pdmesh.sampling.grammars import Grammars
from pdmesh.tasks import together
from pdmesh.v1.worker_pb2 import ModelFingerprint

OpenVllm = Callable[[], AbstractAsyncContextManager[tuple[Any, Path]]]
"""It yields vLLM's `EngineClient`, once the model has loaded, and the model's folder."""


class VllmEngine:
    def __init__(
        self, settings: WorkerSettings, context: EngineContext, open_vllm: OpenVllm
    ) -> None:
        self._open_vllm = open_vllm
        self._settings = settings
        self._context = context
        self.kernels = "vllm"

    async def start(self) -> None:
        """vLLM spawns its processes without forking, so they can start while gRPC runs."""

    async def run(self, loaded: asyncio.Future[LoadedModel]) -> NoReturn:
        async with self._open_vllm() as (client, folder):
            replicas = await self._connect(client.vllm_config)
            ranks = [rank for replica in replicas for rank in replica.ranks]
            serving = self._serve(client, folder, replicas, loaded)
            await together(serving, *(rank.run() for rank in ranks))
        raise AssertionError("the replicas run until they fail")

    async def _connect(self, config: Any) -> list[ReplicaProcesses]:
        engine_id = config.kv_transfer_config.engine_id
        parallel = config.parallel_config
        replicas = []
        for index in range(parallel.data_parallel_size):
            own_id = f"{engine_id}_dp{index}" if parallel.data_parallel_size > 1 else engine_id
            num_ranks = parallel.tensor_parallel_size
            replicas.append(ReplicaProcesses(index, own_id, num_ranks, self._context.fallbacks))
            await replicas[-1].connect()
        return replicas

    async def _serve(
        self,
        client: Any,
        folder: Path,
        processes: list[ReplicaProcesses],
        loaded: asyncio.Future[LoadedModel],
    ) -> None:
        settings = self._settings
        config = client.vllm_config
        transport_config = self._context.transport_config
        vocab_size = config.model_config.get_vocab_size()
        offers = []
        for own in processes:
            offers += await own.open(settings, transport_config)
        descriptions = processes[0].descriptions
        self.kernels = descriptions[0].back_end
        model_fingerprint = await asyncio.to_thread(self._fingerprint, config, folder)
        model_fingerprint.kv_form = support.kv_form(config, descriptions[0].has_opaque_states)
        grammars = Grammars(folder, vocab_size)
        replicas = [self._make_replica(client, own, grammars) for own in processes]
        model = LoadedModel(
            fingerprint=model_fingerprint,
            vocab_size=vocab_size,
            context_length=min(own.hello.context_length for own in processes),
            max_running_requests=config.scheduler_config.max_num_seqs * len(replicas),
            geometries=[description.cache.geometry for description in descriptions],
            transports=offered_by_all(offers),
            replicas=replicas,
            engine_version=vllm.__version__,
            missing_features=support.missing_features(config),
            has_foreign_layout=True,
        )
        loaded.set_result(model)
        await together(*(replica.run(settings.watchdog_timeout_s) for replica in replicas))

    def _fingerprint(self, config: Any, folder: Path) -> ModelFingerprint:
        overrides = self._settings.model_overrides
        found = fingerprint(folder, overrides)
        if config.load_config.load_format == "dummy":
            found.weights = "dummy"
        if not read_config(folder, overrides).get("quantization_config"):
            found.weight_dtype = config.model_config.quantization or ""
        found.dtype = dtype_name(config.model_config.dtype)
        return found

    def _make_replica(
        self, client: Any, processes: ReplicaProcesses, grammars: Grammars
    ) -> VllmReplica:
        settings = self._settings
        config = client.vllm_config
        cache = processes.descriptions[0].cache
        blocks_per_page = sum(part.blocks_per_page for part in cache.pools[0].groups)
        limits = AdmissionLimits(
            max_running=config.scheduler_config.max_num_seqs,
            max_waiting=settings.max_queued_requests,
            max_receiving=settings.max_pending_handoffs
            if isinstance(settings, DecodeSettings)
            else 0,
            pool_tokens=processes.hello.num_blocks // blocks_per_page * cache.geometry.page_size,
            chunk_tokens=config.scheduler_config.max_num_batched_tokens,
        )
        staging = StagingAllocator(self._context.transport_config.staging_bytes)
        rank = processes.index if config.parallel_config.data_parallel_size > 1 else None
        secret = processes.hello.secret
        return VllmReplica(
            TransferReplica(processes.index, processes.transfer_ranks(), staging),
            processes,
            ReplicaClient(client, rank, secret, cache, support.has_sampler(config)),
            Admission(limits),
            grammars,
            settings.queue_timeout_s,
            self._context.on_load_change,
        )
