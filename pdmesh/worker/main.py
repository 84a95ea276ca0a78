"""The entry point of a worker process."""

import asyncio
import pkgutil
from typing import NoReturn

from pdmesh.config.settings import WorkerSettings
from pdmesh.runtime.process import run_service
from pdmesh.runtime.watchdog import watch_event_loop
from pdmesh.tasks import until

ENGINES = {
    "pdmesh": "pdmesh.engine.builtin:BuiltinEngine",
    "vllm": "pdmesh.integrations.vllm.launch:make_engine",
}
"""Each engine's `EngineFactory`. Only the one in use is imported."""


def run_worker(role_name: str, settings_class: type[WorkerSettings]) -> NoReturn:
    async def serve(settings: WorkerSettings, drain: asyncio.Event) -> None:
        # These are slow to import, torch above all, so the flags are checked first.
        from pdmesh.worker.role import load_role
        from pdmesh.worker.server import Worker

        make_engine = pkgutil.resolve_name(ENGINES[settings.engine])
        worker = Worker(settings, load_role(role_name), make_engine, drain)
        await until(worker.run(), watch_event_loop(settings.watchdog_timeout_s))

    run_service(role_name, settings_class, serve)
