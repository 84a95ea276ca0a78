"""Runs workers on a Ray cluster. Each is an ordinary process that an actor starts and watches."""

import asyncio
import contextlib
import logging
import os
import tempfile
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from pdmesh.config.settings import WorkerSettings
from pdmesh.errors import ExitError, StartupError
from pdmesh.launch import interpreter
from pdmesh.launch.child import STOP_TIMEOUT_S, Child
from pdmesh.launch.plan import LaunchPlan, on_device, spread_over_nodes, with_defaults, with_values
from pdmesh.recipes.sections import Resources
from pdmesh.rpc.options import listen
from pdmesh.runtime.disk import explaining_full_disk
from pdmesh.telemetry.logs import standard_error

log = logging.getLogger(__name__)

NAMESPACE = "pdmesh"
LOG_POLL_S = 0.5
INHERITED_PREFIXES = ("OTEL_", "HF_TOKEN")
"""Workers on every node get the supervisor's variables that have these prefixes."""
WAITING_NOTICE_S = 15.0
LAST_WORDS_S = 3.0
"""Once one of a worker's nodes has exited, the others have this long to log why they follow."""

Bundle = dict[str, float]


def join_cluster() -> str:
    """Connects this process to Ray, and returns this node's address."""
    try:
        address = os.environ.get("RAY_ADDRESS", "auto")
        options = {"log_to_driver": False, "logging_level": logging.ERROR}
        ray.init(address, namespace=NAMESPACE, ignore_reinit_error=True, **options)  # type: ignore[arg-type]
    except ConnectionError:
        raise StartupError("this machine is in no Ray cluster; see `ray start`") from None
    return node_address()


def node_address() -> str:
    return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]


def _actor_in(group: Any, index: int) -> Any:
    """Starts an actor that takes the whole of one bundle of a placement group."""
    bundle = group.bundle_specs[index]
    strategy = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=index)
    needs = {"num_cpus": bundle["CPU"], "num_gpus": bundle.get("GPU", 0)}
    return ray.remote(_WorkerActor).options(scheduling_strategy=strategy, **needs).remote()


def _bundles(worker: WorkerSettings, cpus_per_rank: int) -> list[Bundle]:
    ranks = worker.ranks_on_a_node
    gpus = {} if worker.device == "cpu" else {"GPU": float(ranks)}
    return [{"CPU": float(ranks * cpus_per_rank), **gpus} for _ in range(worker.num_nodes)]


def place(plan: LaunchPlan, resources: Resources) -> LaunchPlan:
    """Joins the cluster, and fits the workers to its nodes."""
    this_node = join_cluster()
    nodes = _live_nodes()
    workers = [_fitted(worker, nodes, resources.reserved_cpus) for worker in plan.workers]
    _check_room(workers, nodes, resources.reserved_cpus)
    return replace(plan, bootstrap=with_defaults(plan.bootstrap, host=this_node), workers=workers)


def place_another(
    worker: WorkerSettings, running: Sequence[WorkerSettings], cpus_per_rank: int
) -> WorkerSettings:
    """Fits one more worker to the nodes that the cluster has now."""
    nodes = _live_nodes()
    worker = _fitted(worker, nodes, cpus_per_rank)
    _check_room([*running, worker], nodes, cpus_per_rank)
    return worker


def _live_nodes() -> list[Counter[str]]:
    return [Counter(node["Resources"]) for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]


def _fitted(
    worker: WorkerSettings, nodes: list[Counter[str]], cpus_per_rank: int
) -> WorkerSettings:
    gpus_per_node = int(max(node["GPU"] for node in nodes))
    worker = on_device(worker, gpus_per_node)
    if worker.device != "cpu":
        worker = spread_over_nodes(worker, gpus_per_node)
    if worker.engine_python and interpreter.is_relative(worker.engine_python):
        # An actor's working directory is that of its Ray node.
        worker = with_values(worker, engine_python=str(Path(worker.engine_python).absolute()))
    return with_defaults(worker, num_threads=cpus_per_rank * worker.num_ranks)


def _check_room(
    workers: list[WorkerSettings], nodes: list[Counter[str]], cpus_per_rank: int
) -> None:
    """Refuses workers that the cluster has no room for, which Ray would leave waiting for ever."""
    free = [node.copy() for node in nodes]
    for worker in sorted(workers, key=lambda worker: -worker.num_ranks):
        bundles = _bundles(worker, cpus_per_rank)
        fitting = [node for node in free if node >= Counter(bundles[0])]
        if len(fitting) < len(bundles):
            setting = "ranks_per_node" if worker.engine == "pdmesh" else "its parallel sizes"
            raise StartupError(
                f"{worker.worker_id} needs {len(bundles)} nodes with {bundles[0]} free, and Ray "
                f"would have {len(fitting)}; see {setting} and resources.cpus_per_rank"
            )
        for node in fitting[: len(bundles)]:
            node.subtract(bundles[0])


class _ChildOfActor(Child):
    # Ray's uvloop has no `process_group`.
    _detach_options = MappingProxyType({"start_new_session": True})


class _WorkerActor:
    """Runs one node of a worker. If the actor dies that does too, as under a local supervisor."""

    async def free_address(self) -> tuple[str, int]:
        with listen(node_address(), 0) as listener:
            return node_address(), listener.getsockname()[1]

    async def why_not_startable(
        self, settings: WorkerSettings, environment: Mapping[str, str]
    ) -> str | None:
        """Checks the worker's interpreter here, since the supervisor's node needn't have it."""
        try:
            await asyncio.to_thread(interpreter.check, settings, {**os.environ, **environment})
        except StartupError as error:
            return f"on {node_address()}, {error}"
        return None

    async def start(
        self, role: str, settings: WorkerSettings, environment: Mapping[str, str]
    ) -> str | None:
        """Returns why the worker couldn't start, if this node's disk is full."""
        settings = with_defaults(settings, host=node_address())
        try:
            with explaining_full_disk(), tempfile.NamedTemporaryFile(prefix="pdmesh-") as file:
                self._log = open(file.name, "rb")  # noqa: SIM115 - it lasts as long as the actor
                self._child = _ChildOfActor(role, settings, environment, Path(file.name))
                await self._child.start()
        except ExitError as error:
            return f"on {node_address()}, {error}"
        self._exit = asyncio.create_task(self._child.wait())
        return None

    async def poll(self) -> tuple[bytes, str, int | None]:
        """Returns the worker's log since the last call, its role, and any exit code."""
        await asyncio.wait([self._exit], timeout=LOG_POLL_S)
        code = self._exit.result() if self._exit.done() else None
        return self._log.read(), self._child.role, code

    async def stop(self, drain_s: float) -> None:
        await self._child.stop(drain_s)


class RayChild(Child):
    """A worker on Ray. Each start places it afresh, so that it can come back on another node."""

    settings: WorkerSettings

    def __init__(self, *arguments: Any, cpus_per_rank: int) -> None:
        super().__init__(*arguments)
        self._bundles = _bundles(self.settings, cpus_per_rank)
        self._task: asyncio.Task[int] | None = None
        self._first_actor: Any = None

    async def start(self) -> None:
        self._task = asyncio.create_task(self._run())

    async def _run(self) -> int:
        name = f"{self.name}-{uuid.uuid4().hex}"
        group = ray.util.placement_group(self._bundles, "STRICT_SPREAD", name)
        try:
            placed = asyncio.ensure_future(group.ready())
            while not (await asyncio.wait([placed], timeout=WAITING_NOTICE_S))[0]:
                log.warning("%s waits for Ray to find %s", self.name, self._bundles)
            actors = [_actor_in(group, node_rank) for node_rank in range(len(self._bundles))]
            self._first_actor = actors[0]
            return await self._run_nodes(actors)
        except ray.exceptions.RayError as error:
            self._write_log(f"{self.name} lost its actor or its node: {error}\n".encode())
            return 1
        finally:
            self._first_actor = None
            ray.util.remove_placement_group(group)

    async def _run_nodes(self, actors: list[Any]) -> int:
        """Returns the exit code of the node that ends first."""
        for actor in actors:
            if reason := await actor.why_not_startable.remote(self.settings, self.environment):
                self._write_log(f"{self.name} can't start: {reason}\n".encode())
                return StartupError.exit_code
        nodes = zip(actors, await self._settings_by_node(actors), strict=True)
        runs = [asyncio.create_task(self._run_node(*node)) for node in nodes]
        try:
            ended, _ = await asyncio.wait(runs, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait(runs, timeout=LAST_WORDS_S)
            # A frozen process wouldn't notice that its actor has gone.
            pairs = zip(actors, runs, strict=True)
            if stops := [actor.stop.remote(0) for actor, run in pairs if not run.done()]:
                await asyncio.wait(map(asyncio.ensure_future, stops), timeout=2 * STOP_TIMEOUT_S)
            return ended.pop().result()
        finally:
            for run in runs:
                run.cancel()
            await asyncio.gather(*runs, return_exceptions=True)

    async def _settings_by_node(self, actors: list[Any]) -> list[WorkerSettings]:
        if len(actors) == 1:
            return [self.settings]
        host, port = await actors[0].free_address.remote()
        settings = with_defaults(self.settings, dist_init_port=port)
        return [
            with_values(settings, node_rank=node_rank, dist_init_addr=host)
            for node_rank in range(len(actors))
        ]

    async def _run_node(self, actor: Any, settings: WorkerSettings) -> int:
        inherited = {
            key: text for key, text in os.environ.items() if key.startswith(INHERITED_PREFIXES)
        }
        if reason := await actor.start.remote(
            self.role, settings, {**inherited, **self.environment}
        ):
            self._write_log(f"{self.name} can't start: {reason}\n".encode())
            return ExitError.exit_code
        while True:
            logged, role, code = await actor.poll.remote()
            if settings.node_rank == 0:
                self.role = role
            self._write_log(logged)
            if code is not None:
                return int(code)

    def _write_log(self, logged: bytes) -> None:
        """A log that is blocked, or whose disk is full, must not stop the worker."""
        with contextlib.suppress(OSError), self.open_log() as file:
            if file:
                file.write(logged)
            elif logged:
                standard_error().write(logged.decode(errors="replace"))

    async def wait(self) -> int:
        return await asyncio.shield(self._task) if self._task else 0

    async def stop(self, drain_s: float = 0.0) -> None:
        if self._task:
            with contextlib.suppress(ray.exceptions.RayError):
                if self._first_actor:
                    await self._first_actor.stop.remote(drain_s)
                    await asyncio.wait([self._task], timeout=2 * LOG_POLL_S)
            self._task.cancel()
            await asyncio.wait([self._task])
