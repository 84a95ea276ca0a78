"""Runs a plan's processes: starts them, restarts those that die, and leaves nothing behind."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from pdmesh.client.gateway import GatewayClient
from pdmesh.config.settings import ServingSettings
from pdmesh.config.values import first_key, join_address, split_address
from pdmesh.errors import ExitError, RefusedError, StartupError
from pdmesh.launch.child import Child
from pdmesh.launch.launchers import Launcher
from pdmesh.launch.plan import role_of
from pdmesh.rpc import token_file
from pdmesh.rpc.addresses import is_wildcard
from pdmesh.runtime.backoff import Backoff
from pdmesh.tasks import together, until

log = logging.getLogger(__name__)

FINAL_EXIT_CODES = (StartupError.exit_code, RefusedError.exit_code)
FIRST_RESTART_S = 1.0
LONGEST_RESTART_S = 30.0
STABLE_AFTER_S = 2 * LONGEST_RESTART_S
"""A process that ran for this long before it died is restarted after the shortest pause again."""
WAITING_NOTICE_S = 15.0
READY_POLL_S = 0.1
STOP_ORDER = (["gateway"], ["prefill", "decode"], ["bootstrap"])


class ChildExitError(ExitError):
    """A process that the mesh needs has ended. That process has logged its own reason."""

    def __init__(self, child: Child, code: int) -> None:
        super().__init__(f"{child.name} {_describe_exit(code)}")
        self.name = child.name
        self.exit_code = code if code > 0 else 1


def _describe_exit(code: int) -> str:
    return f"exited with code {code}" if code >= 0 else f"was killed by signal {-code}"


@dataclass(frozen=True)
class RunningMesh:
    gateway: GatewayClient
    grpc_address: str
    bootstrap_address: str
    token_path: Path | None


class Supervisor:
    def __init__(
        self,
        launcher: Launcher,
        on_ready: Callable[[RunningMesh], Awaitable[None]],
        restarts: bool = True,
    ) -> None:
        self._launcher = launcher
        self._plan = launcher.plan
        self._restarts = restarts
        self._on_ready = on_ready
        self._children: list[Child] = []
        self._was_ready = False
        self._files = ExitStack()

    async def run(self, drain: asyncio.Event) -> None:
        try:
            await until(drain.wait(), self._run())
            for child in self._children:
                if child.role == "gateway" and self._was_ready:
                    await child.stop(self._plan.gateway.drain_timeout_s)
        finally:
            self._files.close()
            for roles in STOP_ORDER:
                children = [child for child in self._children if child.role in roles]
                await asyncio.gather(*(child.stop() for child in children))

    async def _run(self) -> None:
        bootstrap = await self._start(self._launcher.child("bootstrap", self._plan.bootstrap))
        announced = await self._pin_ports(bootstrap, port="grpc")
        host, port = split_address(announced["grpc"])
        address = join_address("127.0.0.1" if is_wildcard(host) else host, port)
        token_path = self._publish_token(port)

        def joining(role: str, settings: ServingSettings) -> Child:
            return self._launcher.child(role, settings.model_copy(update={"bootstrap": address}))

        gateway = await self._start(joining("gateway", self._plan.gateway))
        for settings in self._plan.workers:
            await self._start(joining(role_of(settings), settings))
        addresses = await self._pin_ports(gateway, port="http", grpc_port="grpc")
        keys = self._plan.gateway.admin_api_key or self._plan.gateway.api_key
        client = GatewayClient(addresses["http"], first_key(keys), self._plan.gateway.tls_cert)
        running = RunningMesh(client, addresses["grpc"], address, token_path)
        await together(self._await_ready(running), *map(self._keep_alive, self._children))

    def _publish_token(self, port: int) -> Path | None:
        token = self._plan.bootstrap.cluster_token
        try:
            published = token_file.publish(port, token.get_secret_value() if token else "")
            return self._files.enter_context(published)
        except OSError as error:
            log.warning("can't leave the cluster token for other commands: %s", error)
            return None

    async def _start(self, child: Child) -> Child:
        self._children.append(child)
        await child.start()
        return child

    async def _pin_ports(self, child: Child, **announced_as: str) -> dict[str, str]:
        """Waits for the child's addresses, and makes a restart take the same ports.

        `announced_as` gives, for each port setting, the name of the address that has its port.
        """
        addresses = await child.addresses()
        if addresses is None:
            raise ChildExitError(child, await child.wait())
        ports = {key: int(addresses[name].rpartition(":")[2]) for key, name in announced_as.items()}
        child.settings = child.settings.model_copy(update=ports)
        return addresses

    async def _await_ready(self, running: RunningMesh) -> None:
        async with running.gateway as gateway:
            logged_at = time.monotonic()
            while reason := await gateway.why_not_ready():
                if time.monotonic() - logged_at > WAITING_NOTICE_S:
                    log.info("not ready yet: %s", reason)
                    logged_at = time.monotonic()
                await asyncio.sleep(READY_POLL_S)
            self._was_ready = True
            await self._on_ready(running)

    async def _keep_alive(self, child: Child) -> None:
        backoff = Backoff(FIRST_RESTART_S, LONGEST_RESTART_S)
        is_worker = child.role in ("prefill", "decode")
        while True:
            started = time.monotonic()
            code = await child.wait()
            if not (self._was_ready and self._restarts):
                raise ChildExitError(child, code)
            if code in FINAL_EXIT_CODES:
                if not is_worker:
                    raise ChildExitError(child, code)
                log.warning("%s %s, and won't be restarted", child.name, _describe_exit(code))
                return
            if code == 0 or time.monotonic() - started > STABLE_AFTER_S:
                backoff.reset()
            pause_s = backoff.next_pause_s()
            log.warning("%s %s; restarting it in %g s", child.name, _describe_exit(code), pause_s)
            await asyncio.sleep(pause_s)
            try:
                await child.start()
            except StartupError as error:  # A worker's engine_python has gone since it started.
                log.warning("%s won't be restarted: %s", child.name, error)
                return
