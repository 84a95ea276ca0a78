"""Starts a real bootstrap and gateway, with workers whose steps only take their calibrated time."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from free_mesh import wait_until_ready
from servers import THIS_CHECKOUT, free_port, started

from pdmesh.config.names import flag
from pdmesh.config.settings import WorkerSettings
from pdmesh.simulator.costs import read_costs


@contextmanager
def timed_mesh(
    costs_file: Path,
    num_prefills: int,
    num_decodes: int,
    gateway_flags: Sequence[str] = (),
    worker_flags: Sequence[str] = (),
) -> Iterator[str]:
    """Yields the gateway's URL. The workers are prefill-0, decode-0 and so on, as under `up`."""
    measured = read_costs(costs_file).workers[0].settings
    calibrated_flags = [
        f"{flag(name)}={value}"
        for name, value in measured.items()
        if value != WorkerSettings.model_fields[name].default
    ]
    port = free_port()
    bootstrap_port = free_port()
    common = ["--bootstrap", f"127.0.0.1:{bootstrap_port}", "--log-level", "warning"]
    expected = ["--expect-prefill", str(num_prefills), "--expect-decode", str(num_decodes)]
    gateway = [*common, *expected, "--model", str(measured["model"]), "--port", str(port)]
    commands = [
        THIS_CHECKOUT.pdmesh("bootstrap", "--port", str(bootstrap_port), "--log-level", "warning"),
        THIS_CHECKOUT.pdmesh("gateway", *gateway, *gateway_flags),
    ]
    for role, count in (("prefill", num_prefills), ("decode", num_decodes)):
        for index in range(count):
            flags = [*common, *calibrated_flags, "--worker-id", f"{role}-{index}", *worker_flags]
            commands.append(
                THIS_CHECKOUT.benchmark("timed_worker.py", str(costs_file), role, *flags)
            )
    with ExitStack() as stack:
        for command in commands:
            stack.enter_context(started(command))
        asyncio.run(wait_until_ready(port))
        yield f"http://127.0.0.1:{port}"
