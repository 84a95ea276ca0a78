"""The workers that a supervisor keeps alive, which can be added and removed while it runs."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from pdmesh.config.roles import role_of, role_settings_of, with_role
from pdmesh.config.settings import WorkerSettings
from pdmesh.errors import StartupError
from pdmesh.launch.child import Child
from pdmesh.launch.control import SupervisedWorker
from pdmesh.launch.launchers import Launcher
from pdmesh.launch.plan import with_values
from pdmesh.launch.restarts import keep_alive
from pdmesh.tasks import until

log = logging.getLogger(__name__)


@dataclass
class _Kept:
    child: Child
    first_settings: WorkerSettings
    num_restarts: int = 0
    removal_requested: asyncio.Event = field(default_factory=asyncio.Event)


class SupervisedWorkers:
    def __init__(self, launcher: Launcher, may_restart: Callable[[], bool]) -> None:
        self._launcher = launcher
        self._may_restart = may_restart
        self._bootstrap_address = ""
        self._kept: dict[str, _Kept] = {}
        self._used_ids: set[str] = set()
        self._tasks = asyncio.TaskGroup()
        self._is_stopping = False

    async def start(self, bootstrap_address: str) -> None:
        """Starts the plan's workers. Call `run` next."""
        self._bootstrap_address = bootstrap_address
        for settings in self._launcher.plan.workers:
            await self._start(settings, template_id=None)

    async def run(self) -> None:
        async with self._tasks:
            for kept in list(self._kept.values()):
                self._tasks.create_task(self._keep(kept))
            await asyncio.Future()

    def describe(self) -> list[SupervisedWorker]:
        return [
            SupervisedWorker(
                id=worker_id,
                model=kept.first_settings.model_name,
                role=kept.child.role,
                num_restarts=kept.num_restarts,
                is_leaving=kept.removal_requested.is_set(),
            )
            for worker_id, kept in self._kept.items()
        ]

    async def add(self, model_name: str, role: str) -> None:
        """Raises StartupError if there is no room for the worker."""
        if self._is_stopping or not self._may_restart():
            raise StartupError("`up` is starting or stopping")
        template = self._launcher.template(model_name, role)
        ids = (f"{role}-{index}" for index in itertools.count())
        worker_id = next(each for each in ids if each not in self._used_ids)
        settings = with_values(self._in_role(template, role), worker_id=worker_id, port=0)
        running = [kept.first_settings for kept in self._kept.values()]
        settings = self._launcher.place_another(settings, running)
        log.info("starting %s", worker_id)
        self._tasks.create_task(self._keep(await self._start(settings, template.worker_id)))

    def remove(self, worker_id: str) -> None:
        """Drains the worker. However it then ends, it is not restarted."""
        if not self._may_restart():
            raise StartupError("`up` is still starting")
        if kept := self._kept.get(worker_id):
            kept.removal_requested.set()

    async def stop(self, drain_s: float = 0.0) -> None:
        """Stops every worker, after that long for its requests."""
        self._is_stopping = True
        for kept in self._kept.values():
            kept.removal_requested.set()
        await asyncio.gather(*(kept.child.stop(drain_s) for kept in self._kept.values()))

    async def _start(self, settings: WorkerSettings, template_id: str | None) -> _Kept:
        settings = with_values(settings, bootstrap=self._bootstrap_address)
        child = self._launcher.child(role_of(settings), settings, template_id)
        kept = self._kept[child.name] = _Kept(child, settings)
        self._used_ids.add(child.name)
        try:
            await child.start()
        except (StartupError, OSError):
            del self._kept[child.name]
            raise
        return kept

    async def _keep(self, kept: _Kept) -> None:
        child = kept.child

        async def keep_until_it_leaves() -> None:
            await keep_alive(child, self._may_restart, partial(self._before_restart, kept))
            kept.removal_requested.set()

        await until(kept.removal_requested.wait(), keep_until_it_leaves())
        await child.stop(kept.first_settings.drain_timeout_s)
        del self._kept[child.name]
        if terms := self._launcher.sharing_terms(kept.first_settings):
            terms.set_vacant(True)

    def _before_restart(self, kept: _Kept) -> None:
        """A worker comes back with the role that it last had."""
        kept.num_restarts += 1
        kept.child.settings = self._in_role(kept.first_settings, kept.child.role)

    def _in_role(self, settings: WorkerSettings, role: str) -> WorkerSettings:
        if role_of(settings) == role:
            return settings
        template = self._launcher.template(settings.model_name, role)
        role_settings = role_settings_of(template) if role_of(template) == role else ""
        try:
            return with_role(settings, role, role_settings)
        except ValueError as error:
            raise StartupError(f"a {role} worker can't be like the others: {error}") from None
