"""Makes an operator's own `vllm serve` a worker of the mesh."""

import asyncio
import contextlib
import json
import logging
import os
import signal
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path
from typing import Any

import vllm

from pdmesh.checkpoint.files import locate
from pdmesh.config.names import canonical, variable
from pdmesh.config.settings import DecodeSettings, PrefillSettings, WorkerSettings
from pdmesh.config.sources import resolve
from pdmesh.config.vllm import DERIVED_FLAGS, FLAGS
from pdmesh.errors import ExitError, StartupError
from pdmesh.integrations.vllm import support
from pdmesh.integrations.vllm.engine import VllmEngine
from pdmesh.integrations.vllm.plugin import CONNECTOR
from pdmesh.runtime.process import check_worker
from pdmesh.telemetry.logs import configure_logs
from pdmesh.telemetry.tracing import configure_tracing
from pdmesh.worker.role import load_role
from pdmesh.worker.server import Worker

log = logging.getLogger(__name__)

ROLES: dict[str, tuple[str, type[WorkerSettings]]] = {
    "kv_producer": ("prefill", PrefillSettings),
    "kv_consumer": ("decode", DecodeSettings),
}
DECIDED_BY_VLLM = {
    *FLAGS,
    *DERIVED_FLAGS,
    "model_revision",
    *("engine", "engine_python", "engine_args", "device", "cpus", "num_threads", "host_ranks"),
}
"""vLLM has started by the time that the worker does, so these settings could have no effect."""


def join(client: Any) -> asyncio.Task[None]:
    """Returns the worker's task. A StartupError here keeps vLLM's server from starting."""
    config = client.vllm_config
    transfer = config.kv_transfer_config
    if not (transfer and transfer.kv_connector == CONNECTOR and transfer.kv_role in ROLES):
        raise StartupError(
            f"to join a mesh, --kv-transfer-config needs the kv_connector {CONNECTOR}, and the "
            "kv_role kv_producer (for prefill) or kv_consumer (for decode)"
        )
    if config.parallel_config._api_process_count > 1:
        raise StartupError("to join a mesh, vLLM needs --api-server-count 1")
    role, settings_class = ROLES[transfer.kv_role]
    settings = _read_settings(role, settings_class, config)
    name = str(settings.worker_id)
    configure_logs(name, settings.log_level, settings.log_format)
    check_worker(role, name, settings)
    support.check_version(vllm.__version__, settings.allow_untested_engine)
    support.check_config(config)
    folder = locate(settings.model, weights=True, revision=settings.model_revision)

    @contextlib.asynccontextmanager
    async def running_vllm() -> AsyncIterator[tuple[Any, Path]]:
        yield client, folder

    make_engine = partial(VllmEngine, open_vllm=running_vllm)
    flush_spans = configure_tracing(role, name)
    worker = Worker(settings, load_role(role), make_engine, asyncio.Event())
    return asyncio.create_task(_run(worker, flush_spans))


def _read_settings(role: str, settings_class: type[WorkerSettings], config: Any) -> WorkerSettings:
    """They come from `kv_connector_extra_config`, from `PDMESH_` variables, and from vLLM."""
    extra = config.kv_transfer_config.kv_connector_extra_config
    given = {canonical(key): value for key, value in extra.items()}
    for name in sorted(DECIDED_BY_VLLM):
        if name in given or os.environ.get(variable(name)):
            source = f"kv_connector_extra_config's {name}" if name in given else variable(name)
            raise StartupError(f"{source} can't apply inside `vllm serve`; use vLLM's own flags")
    model = config.model_config
    if callable(model.hf_overrides):
        raise StartupError("to join a mesh, --hf-overrides must be JSON")
    given |= {
        "engine": "vllm",
        "model": model.model,
        "served_model_name": model.served_model_name,
        "tensor_parallel_size": config.parallel_config.tensor_parallel_size,
        "data_parallel_size": config.parallel_config.data_parallel_size,
    }
    # vLLM ignores the revision of a folder, and when offline it gives the cached folder as `model`.
    if model.revision and not Path(model.model).is_dir():
        given["model_revision"] = str(model.revision)
    if model.hf_overrides:
        given["json_model_override_args"] = json.dumps(model.hf_overrides)
    settings = resolve(settings_class, given, os.environ)
    worker_id = settings.worker_id or f"{role}-{os.urandom(3).hex()}"
    return settings.model_copy(update={"worker_id": worker_id})


async def _run(worker: Worker, flush_spans: Callable[[], object]) -> None:
    """The server stops when its worker has drained or failed, as a worker's own process would."""
    try:
        await worker.run()
    except ExitError as error:
        log.error("%s", error)
    except Exception:
        log.exception("stopped by an error")
    await asyncio.to_thread(flush_spans)
    os.kill(os.getpid(), signal.SIGTERM)
