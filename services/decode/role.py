"""The decode role. It pairs with prefill workers, and is ready after its first handshakes."""

import asyncio

import grpc

from pdmesh.config.settings import DecodeSettings
from pdmesh.errors import RefusedError, RestartError
from pdmesh.kv_transfer.client import ReceiverConfig
from pdmesh.kv_transfer.protocol import refusals
from pdmesh.kv_transfer.protocol.pairings import is_fake
from pdmesh.kv_transfer.protocol.receiver import Timeouts
from pdmesh.tasks import together
from pdmesh.v1 import decode_pb2, decode_pb2_grpc
from pdmesh.v1.worker_pb2 import ROLE_DECODE, WORKER_STATE_STARTING, Pairing
from pdmesh.worker.role import RoleContext

from .generation import GenerationContext
from .peers import Peers
from .service import DecodeServicer

MAX_QUARANTINED_SHARE = 0.5
"""The share of a pool. Such pages come back only when the worker closes its links, by exiting."""
QUARANTINE_CHECKS = 2
"""It exits once this many checks in a row find a pool over that share."""


class DecodeRole:
    kind = ROLE_DECODE
    service_file = decode_pb2.DESCRIPTOR

    def __init__(self, settings: DecodeSettings, context: RoleContext) -> None:
        info = context.info
        replicas = context.replicas
        self._lifecycle = context.lifecycle
        self._record = context.record
        self._replicas = replicas.all
        self._transfer_timeout_s = settings.transfer_timeout_s
        self._peers = Peers(settings, context)
        timeouts = Timeouts(settings.handoff_timeout_s, settings.transfer_timeout_s)
        receiver = ReceiverConfig(
            info.incarnation, replicas.vocab_size, timeouts, context.transfer_stats
        )
        generation = GenerationContext(
            worker_id=info.id,
            peers=self._peers,
            receiver=receiver,
            fallbacks=context.fallbacks,
            short_prompt_tokens=settings.short_prompt_tokens,
            hold_first_token=settings.hold_first_token,
            is_fake=is_fake(info),
        )
        self._servicer = DecodeServicer(
            generation, replicas, context.lifecycle, info.policy.staging_bytes
        )

    def add_to_server(self, server: grpc.aio.Server) -> None:
        decode_pb2_grpc.add_DecodeServicer_to_server(self._servicer, server)

    def pairings(self) -> list[Pairing]:
        return [peer.pairing for peer in self._peers.by_incarnation.values()]

    async def run(self) -> None:
        await together(self._peers.run(), self._follow_peers(), self._watch_quarantine())

    async def close(self) -> None:
        await self._peers.close()

    async def _follow_peers(self) -> None:
        """Becomes ready after the first handshakes, or exits if they are all refusals."""
        peers = self._peers
        lifecycle = self._lifecycle
        while True:
            await peers.changed.wait()
            peers.changed.clear()
            if reason := refusals.refusal_of_decode(self._record(), peers.records):
                raise RefusedError(reason)
            # After a refusal it waits for the peers that are still starting, which may refuse too.
            has_refusal = any(pairing.mismatches for pairing in self.pairings())
            may_yet_exit = has_refusal and not lifecycle.established
            if (
                lifecycle.state == WORKER_STATE_STARTING
                and peers.have_answered
                and not may_yet_exit
            ):
                await lifecycle.become_ready()

    async def _watch_quarantine(self) -> None:
        """Drains and exits when reads that never end have taken too much of a pool."""
        checks_over = 0
        while checks_over < QUARANTINE_CHECKS:
            await asyncio.sleep(self._transfer_timeout_s)
            pools = [pool for replica in self._replicas for pool in replica.stats().pools]
            is_over = any(pool.quarantined > MAX_QUARANTINED_SHARE * pool.total for pool in pools)
            checks_over = checks_over + 1 if is_over else 0
        error = RestartError("reads that never ended hold over half of a pool")
        self._lifecycle.drain_and_fail(error)


ROLE = DecodeRole
