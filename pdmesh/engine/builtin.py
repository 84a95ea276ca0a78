"""pdmesh's own engine: it loads the model on the worker's ranks, and runs the step loops."""

import asyncio
import logging
import os
from pathlib import Path
from typing import NoReturn

from pdmesh.checkpoint.fingerprint import fingerprint
from pdmesh.config.settings import WorkerSettings
from pdmesh.config.values import parse_cpus
from pdmesh.engine import build
from pdmesh.engine.core import EngineCore
from pdmesh.engine.executor.rank_group import RankGroup
from pdmesh.engine.interface import EngineContext, LoadedModel
from pdmesh.engine.replica import BuiltinReplica, run_replicas
from pdmesh.engine.resolved import resolved_settings
from pdmesh.engine.scheduler.scheduler import Scheduler
from pdmesh.engine.sizing.memory import check_model_fits, format_bytes
from pdmesh.engine.sizing.pools import Sizes, choose_sizes
from pdmesh.kernels.cpu.kernels import NativeKernels
from pdmesh.kv.geometry import Geometry
from pdmesh.kv.views import dtype_name
from pdmesh.models.select import AnySpec, fetch
from pdmesh.runtime.core_sharing import CoreSharing
from pdmesh.sampling.grammars import Grammars
from pdmesh.tasks import together

log = logging.getLogger(__name__)


class BuiltinEngine:
    def __init__(self, settings: WorkerSettings, context: EngineContext) -> None:
        self._settings = settings
        self._context = context
        self._ranks = RankGroup(settings, context.fallbacks, context.other_nodes)
        self._kernels = self._ranks.first.kernels

    @property
    def kernels(self) -> str:
        return self._kernels.name

    async def start(self) -> None:
        await self._ranks.start()

    async def run(self, loaded: asyncio.Future[LoadedModel]) -> NoReturn:
        await together(self._load_and_step(loaded), self._ranks.run())
        raise AssertionError("the step loops run until they fail")

    async def _load_and_step(self, loaded: asyncio.Future[LoadedModel]) -> None:
        settings = self._settings
        folder, spec = await asyncio.to_thread(fetch, settings)
        model_fingerprint = await asyncio.to_thread(fingerprint, folder, settings.model_overrides)
        await self._ranks.check_other_nodes(folder, model_fingerprint)
        model_fingerprint.kv_form = spec.kv_form
        if settings.weight_dtype != "auto":
            model_fingerprint.weight_dtype = settings.weight_dtype
        if settings.activation_dtype != "auto":
            model_fingerprint.activation_dtype = settings.activation_dtype
        model_fingerprint.dtype = dtype_name(self._kernels.product_dtype)
        spec = build.choose_spec(settings, spec)
        geometries = build.choose_geometries(settings, spec, self._kernels)
        context_length = build.choose_context(settings, spec)

        sizes = await self._load_weights(folder, spec, geometries, context_length)
        config = self._context.transport_config
        transports = await self._ranks.open_kv_caches(sizes.limits.pool_pages, config)
        if not self._ranks.is_on_cpu:
            log.info("compiling and warming up the kernels")
            await self._ranks.warm_up(sizes.limits)
        grammars = Grammars(folder, spec.vocab_size)
        replicas = []
        num_replicas = settings.data_parallel_size
        schedulers = [Scheduler(geometries[0], sizes.limits) for _ in range(num_replicas)]
        for index, executor in enumerate(self._ranks.executors(schedulers)):
            scheduler = schedulers[index]
            replica = BuiltinReplica(index, settings, scheduler, executor, grammars, self._context)
            replica.prepare_ranks = executor.take_role
            replicas.append(replica)
        self._share_cores(replicas[0].core)
        model = LoadedModel(
            fingerprint=model_fingerprint,
            vocab_size=spec.vocab_size,
            context_length=min(context_length, sizes.kv_tokens),
            max_running_requests=sizes.limits.max_running * len(replicas),
            geometries=geometries,
            transports=transports,
            replicas=replicas,
            resolved_settings=resolved_settings(
                settings, spec, self._kernels, geometries[0], sizes, replicas[0].core
            ),
        )
        loaded.set_result(model)

        group_size = build.replicas_in_step(settings, spec)
        groups = [replicas[i : i + group_size] for i in range(0, len(replicas), group_size)]
        await together(*(run_replicas(group, settings.watchdog_timeout_s) for group in groups))

    async def _load_weights(
        self, folder: Path, spec: AnySpec, geometries: tuple[Geometry, ...], context_length: int
    ) -> Sizes:
        """Returns the sizes of the KV pools that fit beside the weights."""
        settings = self._settings
        ranks = self._ranks
        ranks_sharing_memory = settings.ranks_on_a_node if ranks.is_on_cpu else 1
        await asyncio.to_thread(
            check_model_fits, settings, spec, folder, ranks.first.memory(), ranks_sharing_memory
        )
        weight_bytes = await ranks.load_model(folder, spec, geometries, context_length)
        memory = await ranks.tightest_memory()
        sizes = choose_sizes(settings, geometries[0], memory, weight_bytes, ranks.is_on_cpu)
        log.info("each rank: weights %s, %s", format_bytes(weight_bytes), sizes.summary)
        if sizes.kv_tokens < context_length:
            log.warning(
                "requests are limited to the KV pool's %d tokens, not %d; see --max-total-tokens",
                sizes.kv_tokens,
                context_length,
            )
        return sizes

    def _share_cores(self, core: EngineCore) -> None:
        """Lends this worker's idle cores and borrows another's, if `up` has arranged that."""
        settings = self._settings
        kernels = self._kernels
        sharing = CoreSharing.of(os.environ)
        if sharing:
            core.while_idle = sharing.lending
        if sharing and isinstance(kernels, NativeKernels):
            terms = sharing.terms
            cpus = parse_cpus(terms.cpus) if terms.cpus else ()
            kernels.borrow(sharing.lender_idle_flag, cpus, terms.num_threads)
            core.speedup = lambda: 1 + sharing.num_borrowed_threads / kernels.num_threads
        elif settings.borrow_cores and "borrow_cores" in settings.model_fields_set:
            log.warning("--borrow-cores does nothing here; see Idle cores in docs/running.md")
