"""The frame of every service process: settings in, one clear line and an exit code out."""

import asyncio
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
from pdmesh.launch.cores import pin
from pdmesh.recipes.findings import Findings, report
from pdmesh.recipes.recipe import Group, Recipe
from pdmesh.recipes.rules import check_worker
from pdmesh.telemetry.logs import configure_logs
from pdmesh.telemetry.tracing import FLUSH_TIMEOUT_S, configure_tracing

log = logging.getLogger(__name__)

S = TypeVar("S", bound=Settings)

GC_THRESHOLDS = 20_000, 3, 3
"""A step of many answers makes thousands of objects that all die at its end, without help."""
WORKER_NICENESS = 10
"""Where `up`'s gateway shares the workers' cores, a refusal or a token doesn't wait for a step."""
SUPERVISOR_FD = "PDMESH_SUPERVISOR_FD"
"""Set by `pdmesh up`: a socket that takes announcements, and closes if `up` dies."""


def run_service(
    role: str, kind: type[S], serve: Callable[[S, asyncio.Event], Awaitable[None]]
) -> NoReturn:
    """Runs `serve` until it ends or a signal cancels it. Its event asks it to drain."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    faulthandler.enable()  # A crash in native code logs every thread's stack.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    gc.set_threshold(*GC_THRESHOLDS)
    configure_logs(role, "info")
    if SUPERVISOR_FD in os.environ:
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # It logs from the terminal's background.
        os.nice(WORKER_NICENESS if issubclass(kind, WorkerSettings) else 0)
        threading.Thread(target=_exit_with_supervisor, daemon=True).start()
    exit_code, flush_spans = 0, None
    try:
        settings = from_flags(kind, role, sys.argv[1:], os.environ)
        name = role
        if isinstance(settings, WorkerSettings):
            name = settings.worker_id or f"{role}-{os.urandom(3).hex()}"
            settings = settings.model_copy(update={"worker_id": name})
            pin(settings.cpus)  # Before any library starts a thread.
        configure_logs(name, settings.log_level, settings.log_format)
        if isinstance(settings, WorkerSettings) and SUPERVISOR_FD not in os.environ:
            group = Group(role, name, 1, settings, os.environ)
            alone = Recipe(BootstrapSettings(), GatewaySettings(), [group])
            report(Findings(dict.fromkeys(check_worker(alone, group))))
        flush_spans = configure_tracing(role, name)
        loop, drain = uvloop.new_event_loop(), asyncio.Event()
        loop.run_until_complete(until_signal(serve(settings, drain), drain))
    except ExitError as error:
        log.error("%s", error)
        exit_code = error.exit_code
    except SystemExit:
        raise
    except BaseException:  # Rust's panics are no Exceptions, and Python's own exit is unsafe here.
        log.exception("stopped by an error")
        exit_code = 1
    if flush_spans:
        flusher = threading.Thread(target=flush_spans, daemon=True)
        flusher.start()
        flusher.join(FLUSH_TIMEOUT_S)
    sys.stdout.flush()
    # No clean-up: registered memory must stay mapped, and a read may never return.
    os._exit(exit_code)


async def until_signal(work: Awaitable[None], drain: asyncio.Event) -> None:
    """Awaits `work`. SIGTERM sets `drain`; SIGINT or SIGHUP cancels it, once."""
    task = asyncio.ensure_future(work)
    task.get_loop().add_signal_handler(signal.SIGTERM, drain.set)
    for number in (signal.SIGINT, signal.SIGHUP):
        if number is not signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup
            task.get_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()


def announce(**addresses: str) -> None:
    """Tells `pdmesh up`, if it started this process, which ports were picked."""
    if SUPERVISOR_FD in os.environ:
        os.write(int(os.environ[SUPERVISOR_FD]), json.dumps(addresses).encode() + b"\n")


def _exit_with_supervisor() -> None:
    try:
        os.read(int(os.environ[SUPERVISOR_FD]), 1)
    finally:
        os._exit(1)
