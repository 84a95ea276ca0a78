"""Runs a plan's processes: starts them, keeps them alive, and leaves nothing behind."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pdmesh.client.gateway import GatewayClient
from pdmesh.config.settings import GatewaySettings
from pdmesh.config.values import first_key, join_address, split_address
from pdmesh.launch.child import Child
from pdmesh.launch.control import Command, GatewayChild, Reply
from pdmesh.launch.launchers import Launcher
from pdmesh.launch.plan import with_values
from pdmesh.launch.restarts import ChildExitError, keep_alive
from pdmesh.launch.supervised_workers import SupervisedWorkers
from pdmesh.rpc import token_file
from pdmesh.rpc.addresses import is_wildcard
from pdmesh.tasks import together, until

log = logging.getLogger(__name__)

WAITING_NOTICE_S = 15.0
READY_POLL_S = 0.1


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
        """Without `restarts`, the mesh ends if any process does, and can't be scaled."""
        self._launcher = launcher
        self._plan = launcher.plan
        self._restarts = restarts
        self._on_ready = on_ready
        self._bootstrap = launcher.child("bootstrap", self._plan.bootstrap)
        self._gateway = launcher.child("gateway", self._plan.gateway)
        self._workers = SupervisedWorkers(launcher, self._may_restart)
        self._was_ready = False
        self._files = ExitStack()

    async def run(self, drain: asyncio.Event) -> None:
        if self._restarts:
            plain = self._gateway
            obey = partial(self._obey, drain)
            self._gateway = GatewayChild(plain.settings, plain.environment, plain.log_file, obey)
        try:
            await until(drain.wait(), self._run())
            if self._was_ready:
                await self._gateway.stop(self._plan.gateway.drain_timeout_s)
        finally:
            self._files.close()
            await self._gateway.stop()
            await self._workers.stop()
            await self._bootstrap.stop()

    async def _run(self) -> None:
        await self._bootstrap.start()
        announced = await _pin_ports(self._bootstrap, port="grpc")
        host, port = split_address(announced["grpc"])
        address = join_address("127.0.0.1" if is_wildcard(host) else host, port)
        token_path = self._publish_token(port)

        self._gateway.settings = with_values(self._gateway.settings, bootstrap=address)
        await self._gateway.start()
        await self._workers.start(address)
        addresses = await _pin_ports(self._gateway, port="http", grpc_port="grpc")
        keys = self._plan.gateway.admin_api_key or self._plan.gateway.api_key
        client = GatewayClient(addresses["http"], first_key(keys), self._plan.gateway.tls_cert)
        await together(
            self._workers.run(),
            self._await_ready(RunningMesh(client, addresses["grpc"], address, token_path)),
            keep_alive(self._bootstrap, self._may_restart),
            keep_alive(self._gateway, self._may_restart, self._expect_no_more_than_are_left),
        )

    def _may_restart(self) -> bool:
        return self._was_ready and self._restarts

    def _publish_token(self, port: int) -> Path | None:
        token = self._plan.bootstrap.cluster_token
        try:
            published = token_file.publish(port, token.get_secret_value() if token else "")
            return self._files.enter_context(published)
        except OSError as error:
            log.warning("can't leave the cluster token for other commands: %s", error)
            return None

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

    def _expect_no_more_than_are_left(self) -> None:
        """Otherwise a restarted gateway would wait for ever for workers that have been removed."""
        settings = self._gateway.settings
        assert isinstance(settings, GatewaySettings)
        left = [worker for worker in self._workers.describe() if not worker.is_leaving]
        by_model = []
        for each in settings.for_each_model():
            roles = [worker.role for worker in left if worker.model == each.model_name]
            prefill = min(each.expect_prefill, roles.count("prefill"))
            decode = min(each.expect_decode, roles.count("decode"))
            by_model.append(with_values(each, expect_prefill=prefill, expect_decode=decode))
        self._gateway.settings = settings.with_models(by_model)

    async def _obey(self, drain: asyncio.Event, command: Command) -> Reply:
        if command.action == "add":
            await self._workers.add(command.model, command.role)
        elif command.action == "remove":
            self._workers.remove(command.worker_id)
        elif command.action == "down":
            log.info("stopping, as `pdmesh down` asked")
            await self._workers.stop(self._plan.gateway.drain_timeout_s)
            drain.set()
        revisions = {each.model_name: each.revision for each in self._launcher.templates}
        return Reply(workers=self._workers.describe(), revisions=revisions)


async def _pin_ports(child: Child, **announced_as: str) -> dict[str, str]:
    """Waits for the child's addresses, and makes a restart take the same ports.

    `announced_as` gives, for each port setting, the name of the address that has its port.
    """
    addresses = await child.addresses()
    if addresses is None:
        raise ChildExitError(child, await child.wait())
    ports = {key: int(addresses[name].rpartition(":")[2]) for key, name in announced_as.items()}
    child.settings = child.settings.model_copy(update=ports)
    return addresses
