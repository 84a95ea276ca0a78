"""The prefill role. It is ready at once, and exits if it is new and no decode worker accepts it."""

import asyncio

import grpc

from pdmesh.config.settings import PrefillSettings
from pdmesh.errors import RefusedError
from pdmesh.kv_transfer.protocol import refusals
from pdmesh.kv_transfer.protocol.pairings import are_peers
from pdmesh.kv_transfer.server import HandoffServer
from pdmesh.membership.bootstrap_client import BootstrapWatcher
from pdmesh.v1 import prefill_pb2, prefill_pb2_grpc
from pdmesh.v1.worker_pb2 import ROLE_DECODE, ROLE_PREFILL, Pairing, WorkerRecord
from pdmesh.worker.role import RoleContext

from .service import PrefillServicer


class PrefillRole:
    kind = ROLE_PREFILL
    service_file = prefill_pb2.DESCRIPTOR

    def __init__(self, settings: PrefillSettings, context: RoleContext) -> None:
        self._bootstrap = settings.bootstrap
        self._credentials = context.credentials
        self._info = context.info
        self._record = context.record
        self._lifecycle = context.lifecycle
        replicas = context.replicas
        handoffs = HandoffServer(
            context.info, replicas.for_transfers, settings.hold_timeout_s, context.transfer_stats
        )
        self._servicer = PrefillServicer(handoffs, replicas, context.lifecycle)

    def add_to_server(self, server: grpc.aio.Server) -> None:
        prefill_pb2_grpc.add_PrefillServicer_to_server(self._servicer, server)

    def pairings(self) -> list[Pairing]:
        return []  # Decode workers start the handshakes, and report them.

    async def run(self) -> None:
        await self._lifecycle.become_ready()
        await self._await_first_agreement()

    async def close(self) -> None:
        """Decode workers open the links, and close them."""

    async def _await_first_agreement(self) -> None:
        """Follows what decode workers report of their handshakes, and exits if all refuse."""
        changed = asyncio.Event()
        watcher = BootstrapWatcher(
            self._bootstrap, self._credentials, lambda *_: changed.set(), ROLE_DECODE
        )
        watching = asyncio.create_task(watcher.run())
        try:
            while not self._lifecycle.established:
                await changed.wait()
                changed.clear()
                records = watcher.records.values()
                decodes = [record for record in records if are_peers(self._info, record.info)]
                if any(map(self._has_agreed, decodes)):
                    self._lifecycle.established = True
                if reason := refusals.refusal_of_prefill(self._record(), decodes):
                    raise RefusedError(reason)
        finally:
            watching.cancel()

    def _has_agreed(self, decode: WorkerRecord) -> bool:
        return any(
            pairing.transport and pairing.prefill_incarnation == self._info.incarnation
            for pairing in decode.status.pairings
        )


ROLE = PrefillRole
