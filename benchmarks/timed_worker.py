"""A real worker whose steps only take their calibrated time: timed_worker.py COSTS ROLE [FLAG...].

It has the real scheduler and real handoffs, of a KV cache with a few bytes for each token. It loads
no model, and each step takes as long as it did for a worker that had its cores to itself.
"""

import asyncio
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from pdmesh.config.settings import WorkerSettings
from pdmesh.engine.interface import EngineContext, LoadedModel
from pdmesh.engine.replica import BuiltinReplica, run_replicas
from pdmesh.engine.scheduler.scheduler import Scheduler
from pdmesh.kv.geometry import Geometry, Layout
from pdmesh.kv.memory import KvMemory
from pdmesh.kv.views import copy_tokens
from pdmesh.kv_transfer.agent import TransferAgent
from pdmesh.kv_transfer.agent_client import AgentClient
from pdmesh.kv_transfer.pages import OwnPages
from pdmesh.rpc.ranks import LocalRank
from pdmesh.sampling.grammars import Grammars
from pdmesh.simulator.costs import read_costs
from pdmesh.simulator.deployment import WorkerSpec, matching_costs
from pdmesh.simulator.executor import TimedExecutor
from pdmesh.simulator.step_model import StepShape
from pdmesh.simulator.worker import KERNELS
from pdmesh.v1.worker_pb2 import FEATURE_GRAMMAR, FEATURE_LOGPROBS, ModelFingerprint
from pdmesh.worker.main import ENGINES


@dataclass(frozen=True)
class TinyRank:
    agent: TransferAgent


class TimedEngine:
    """It implements `Engine`. Give it the `num_threads` that the costs were measured with."""

    kernels = KERNELS
    costs_file = Path()

    def __init__(self, settings: WorkerSettings, context: EngineContext) -> None:
        self._spec = WorkerSpec(settings, matching_costs(settings, read_costs(self.costs_file)))
        self._context = context
        self._last_step_end = 0.0
        torch.set_num_threads(1)

    async def start(self) -> None:
        """Its one rank is in the worker's own process."""

    async def run(self, loaded: asyncio.Future[LoadedModel]) -> None:
        spec = self._spec
        context = self._context
        real = spec.costs.loaded
        sizes = spec.sizes
        geometry = shrunk(real.geometries[0])
        memory = KvMemory(geometry, sizes.limits.pool_pages, torch.device("cpu"))
        pages = OwnPages(memory, copy_tokens)
        agent = TransferAgent(0, pages, context.transport_config, context.fallbacks)
        executor = TimedExecutor(real, self._start_step, [AgentClient(LocalRank(TinyRank(agent)))])
        scheduler = Scheduler(geometry, sizes.limits)
        grammars = Grammars(Path(), real.vocab_size)
        replicas = [BuiltinReplica(0, spec.settings, scheduler, executor, grammars, context)]
        model = LoadedModel(
            fingerprint=ModelFingerprint(weights="simulated"),
            vocab_size=real.vocab_size,
            context_length=spec.context_length,
            max_running_requests=sizes.limits.max_running,
            geometries=[geometry],
            transports=agent.transports.names,
            replicas=replicas,
            missing_features=[FEATURE_GRAMMAR, FEATURE_LOGPROBS],
        )
        loaded.set_result(model)
        await run_replicas(replicas, spec.settings.watchdog_timeout_s)

    def _start_step(self, shape: StepShape, on_end: Callable[[], object]) -> None:
        loop = asyncio.get_running_loop()
        duration_s = self._spec.costs.alone.duration_s(shape)
        self._last_step_end = max(self._last_step_end, loop.time()) + duration_s
        loop.call_at(self._last_step_end, on_end)


def shrunk(geometry: Geometry) -> Geometry:
    """Keeps the pools and the page size, so that the scheduler decides as for the model."""
    groups = tuple(
        replace(group, num_layers=1, num_heads=1, key_dim=4, value_dim=min(group.value_dim, 4))
        for group in geometry.groups
    )
    return replace(geometry, layout=Layout.NHD, groups=groups)


if __name__ == "__main__":
    TimedEngine.costs_file = Path(sys.argv.pop(1))
    ENGINES["pdmesh"] = "__main__:TimedEngine"
    runpy.run_module(f"pdmesh.services.{sys.argv.pop(1)}", run_name="__main__")
