"""Starts and ends every service process: its settings, logs, signals and exit code."""

import asyncio
import contextlib
import faulthandler
import gc
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable
from typing import NoReturn, TypeVar

import uvloop

from pdmesh.config.settings import BootstrapSettings, GatewaySettings, Settings, WorkerSettings
from pdmesh.config.sources import from_flags
from pdmesh.errors import ExitError
from pdmesh.recipes.findings import Findings, report
from pdmesh.recipes.recipe import Group, Recipe
from pdmesh.recipes.rules import check_lone_worker
from pdmesh.runtime.cores import pin
from pdmesh.runtime.descriptors import raise_descriptor_limit
from pdmesh.runtime.disk import explaining_full_disk
from pdmesh.telemetry.log_writer import make_pipe_nonblocking
from pdmesh.telemetry.logs import STDERR_FD, STDOUT_FD, configure_logs, flush_logs
from pdmesh.telemetry.tracing import FLUSH_TIMEOUT_S, configure_tracing

log = logging.getLogger(__name__)

S = TypeVar("S", bound=Settings)

GC_THRESHOLDS = 20_000, 3, 3
"""A large step makes thousands of objects that all die at its end, and need no collection."""
WORKER_NICENESS = 10
"""Under `pdmesh up` the gateway may share the workers' cores, and must not wait for their steps."""
SUPERVISOR_FD = "PDMESH_SUPERVISOR_FD"
"""`pdmesh up` sets this variable to a socket that takes announcements, and closes if `up` dies."""


def run_service(
    role: str, settings_type: type[S], serve: Callable[[S, asyncio.Event], Awaitable[None]]
) -> NoReturn:
    """Runs `serve` until it ends or a signal cancels it. The event asks `serve` to drain."""
    _prepare_process(role, is_worker=issubclass(settings_type, WorkerSettings))
    exit_code = 0
    flush_spans = None
    try:
        settings = from_flags(settings_type, role, sys.argv[1:], os.environ)
        make_pipe_nonblocking(STDOUT_FD)  # Until now, `--help` may have been printing there.
        make_pipe_nonblocking(STDERR_FD)
        name = role
        if isinstance(settings, WorkerSettings):
            name = settings.worker_id or f"{role}-{os.urandom(3).hex()}"
            settings = settings.model_copy(update={"worker_id": name})
            pin(settings.cpus)  # This comes before any library starts a thread.
            if settings.node_rank:
                name += f"/node-{settings.node_rank}"
        configure_logs(name, settings.log_level, settings.log_format)
        if isinstance(settings, WorkerSettings) and SUPERVISOR_FD not in os.environ:
            check_worker(role, name, settings)
        flush_spans = configure_tracing(role, name)
        loop = uvloop.new_event_loop()
        drain = asyncio.Event()
        with explaining_full_disk():
            loop.run_until_complete(until_signal(serve(settings, drain), drain))
    except ExitError as error:
        log.error("%s", error)
        exit_code = error.exit_code
    except SystemExit:
        raise
    except BaseException:  # A Rust panic is not an Exception, and Python's own exit is unsafe here.
        log.exception("stopped by an error")
        exit_code = 1
    if flush_spans:
        flusher = threading.Thread(target=flush_spans, daemon=True)
        flusher.start()
        flusher.join(FLUSH_TIMEOUT_S)
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    flush_logs()
    # There is no clean-up: registered memory must stay mapped, and a read may never return.
    os._exit(exit_code)


def _prepare_process(role: str, is_worker: bool) -> None:
    raise_descriptor_limit()
    faulthandler.enable()  # A crash in native code then logs every thread's stack.
    # gRPC's core prints an error for every malformed header, which a client could repeat for ever.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE" if role == "gateway" else "ERROR")
    gc.set_threshold(*GC_THRESHOLDS)
    configure_logs(role, "info")
    if SUPERVISOR_FD in os.environ:
        # The process logs from the terminal's background, which SIGTTOU would stop.
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        if is_worker:
            os.nice(WORKER_NICENESS)
        threading.Thread(target=_exit_with_supervisor, daemon=True).start()


def check_worker(role: str, name: str, settings: WorkerSettings) -> None:
    """Applies the recipe rules to a worker that `pdmesh up` didn't start, and so didn't check."""
    group = Group(role, name, 1, settings, os.environ)
    recipe = Recipe(BootstrapSettings(), GatewaySettings(), [group])
    report(Findings(dict.fromkeys(check_lone_worker(recipe, group))))


async def until_signal(work: Awaitable[None], drain: asyncio.Event) -> None:
    """Awaits `work`. SIGTERM sets `drain`, and the first SIGINT or SIGHUP cancels `work`."""
    task = asyncio.ensure_future(work)

    def cancel_once() -> None:
        if not task.cancelling():
            task.cancel()

    loop = task.get_loop()
    loop.add_signal_handler(signal.SIGTERM, drain.set)
    loop.add_signal_handler(signal.SIGINT, cancel_once)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # Under nohup it stays ignored.
        loop.add_signal_handler(signal.SIGHUP, cancel_once)
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()


def announce(**facts: str) -> None:
    """Tells `pdmesh up`, if it started this process, its addresses or its new role."""
    if SUPERVISOR_FD in os.environ:
        os.write(int(os.environ[SUPERVISOR_FD]), json.dumps(facts).encode() + b"\n")


def _exit_with_supervisor() -> None:
    try:
        os.read(int(os.environ[SUPERVISOR_FD]), 1)
    finally:
        os._exit(1)
