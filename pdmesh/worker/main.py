"""The entry point of a worker process."""

import asyncio
import pkgutil
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from pdmesh.config.settings import WorkerSettings
from pdmesh.runtime.process import run_service
from pdmesh.runtime.watchdog import watch_event_loop
from pdmesh.tasks import AnyCoroutine, until

ENGINES = {
    "pdmesh": "pdmesh.engine.builtin:BuiltinEngine",
    "vllm": "pdmesh.integrations.vllm.launch:make_engine",
}
"""Each engine's `EngineFactory`. Only the one in use is imported."""
OTHER_NODE = "pdmesh.engine.executor.other_node:serve_ranks"
"""This runs any node of a worker but the first. Only the built-in engine spans nodes."""


def run_worker(role_name: str, settings_class: type[WorkerSettings]) -> NoReturn:
    async def serve(settings: WorkerSettings, drain: asyncio.Event) -> None:
        start = _other_node if settings.node_rank else partial(_first_node, role_name)
        await until(start(settings, drain), watch_event_loop(settings.watchdog_timeout_s))

    run_service(role_name, settings_class, serve)


def _first_node(role_name: str, settings: WorkerSettings, drain: asyncio.Event) -> AnyCoroutine:
    # These are slow to import, torch above all, so the flags are checked first.
    from pdmesh.worker.role import load_role
    from pdmesh.worker.server import Worker

    make_engine = pkgutil.resolve_name(ENGINES[settings.engine])
    return Worker(settings, load_role(role_name), make_engine, drain).run()


def _other_node(settings: WorkerSettings, drain: asyncio.Event) -> AnyCoroutine:
    from pdmesh.worker.node import configure_transports, with_threads

    fallbacks: Counter[str] = Counter()
    config = configure_transports(settings, fallbacks)
    serve_ranks: Callable[..., AnyCoroutine] = pkgutil.resolve_name(OTHER_NODE)
    return serve_ranks(with_threads(settings), config, fallbacks, drain)
