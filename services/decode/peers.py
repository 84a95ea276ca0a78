"""A decode worker's prefill peers: it pairs with each, and suspends those that fail.

pending ──the handshake and its test reads pass──▶ agreed ──failures──▶ suspended
   └─────the handshake is refused──▶ refused         ▲──a test read passes──┘
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

import grpc

from pdmesh.config.settings import DecodeSettings
from pdmesh.kv_transfer.client import IncomingHandoff, ReceiverConfig
from pdmesh.kv_transfer.connection import CompletedRead
from pdmesh.kv_transfer.handshake import PairedPrefill, shake_hands
from pdmesh.kv_transfer.protocol import refusals
from pdmesh.kv_transfer.protocol.mismatch import MismatchError
from pdmesh.kv_transfer.protocol.pairings import are_peers, describe_terms, is_fake
from pdmesh.kv_transfer.replica import TransferReplica
from pdmesh.kv_transfer.transport.base import TransportError
from pdmesh.membership.registry import RemoteWorker, WorkerRegistry
from pdmesh.rpc.breaker import Breaker
from pdmesh.rpc.options import Heartbeat
from pdmesh.runtime.backoff import Backoff
from pdmesh.tasks import together
from pdmesh.v1.worker_pb2 import (
    ROLE_PREFILL,
    WORKER_STATE_DRAINING,
    WORKER_STATE_READY,
    Pairing,
    WorkerRecord,
)
from pdmesh.worker.role import RoleContext

log = logging.getLogger(__name__)

FIRST_RETRY_S = 0.25
LONGEST_RETRY_S = 1.0
UNREACHABLE = "it can't be reached"


class Peer:
    """One incarnation of a prefill worker."""

    def __init__(self, remote: RemoteWorker) -> None:
        self.remote = remote
        self.info = remote.record.info
        self.pairing = Pairing(prefill_id=self.info.id, prefill_incarnation=self.info.incarnation)
        """The outcome so far, as the decode worker's record shows it."""
        self.paired: PairedPrefill | None = None
        """It is set once the handshake and the test reads have passed."""
        self.left: asyncio.Future[None] = asyncio.Future()
        self.breaker = Breaker()
        self.suspended = asyncio.Event()
        """It is set while the peer must pass a test read before it is used again."""

    @property
    def has_answered(self) -> bool:
        return bool(self.pairing.transport or self.pairing.mismatches or self.pairing.error)

    @property
    def is_ready(self) -> bool:
        return self.remote.record.status.state == WORKER_STATE_READY

    @property
    def is_usable(self) -> bool:
        return self.is_ready and self.paired is not None and not self.pairing.error

    def new_handoff(
        self,
        config: ReceiverConfig,
        replica: TransferReplica,
        on_read: Callable[[CompletedRead], None],
    ) -> IncomingHandoff:
        assert self.paired, "only a usable peer is given a handoff"
        return IncomingHandoff(config, self.paired, self.left, replica, on_read)


class Peers:
    def __init__(self, settings: DecodeSettings, context: RoleContext) -> None:
        self._info = context.info
        self._lifecycle = context.lifecycle
        self._replicas = context.replicas.for_transfers
        self._fallbacks = context.fallbacks
        self._timeout_s = settings.handshake_timeout_s
        self._tasks = asyncio.TaskGroup()
        self._registry = WorkerRegistry(
            settings.bootstrap,
            context.credentials,
            Heartbeat(settings.heartbeat_s, settings.heartbeat_timeout_s),
            self._on_worker_change,
            ROLE_PREFILL,
            self._is_peer,
        )
        self.by_incarnation: dict[str, Peer] = {}
        self.is_aggregated = True
        """It has no peer and has lost none, so computing a prompt here is no fallback."""
        self.changed = asyncio.Event()

    async def run(self) -> None:
        await together(self._run_pairing_tasks(), self._registry.run())

    async def close(self) -> None:
        """Closes the links and channels that `run` has left open."""
        for peer in self.by_incarnation.values():
            if peer.paired:
                peer.paired.connection.close()
        await self._registry.close()

    @property
    def records(self) -> list[WorkerRecord]:
        """The records of the prefill workers to pair with, including those still starting."""
        return [remote.record for remote in self._registry.remotes.values()]

    @property
    def have_answered(self) -> bool:
        peers = self.by_incarnation.values()
        return self._registry.synced.is_set() and all(peer.has_answered for peer in peers)

    def on_failure(self, peer: Peer, reason: str, has_stuck_read: bool) -> None:
        """A handoff failed. One stuck read suspends the peer, since the next would wait for it."""
        now = time.monotonic()
        peer.breaker.on_failure(now)
        if has_stuck_read or peer.breaker.pause_left_s(now):
            self._suspend(peer, reason)

    async def _run_pairing_tasks(self) -> None:
        async with self._tasks:
            await self._registry.synced.wait()
            self.changed.set()
            await asyncio.Future()

    def _is_peer(self, record: WorkerRecord) -> bool:
        return are_peers(self._info, record.info) and not is_fake(self._info)

    def _on_worker_change(self, incarnation: str, remote: RemoteWorker | None) -> None:
        peer = self.by_incarnation.get(incarnation)
        if remote is None:
            if peer:
                del self.by_incarnation[incarnation]
                peer.left.set_result(None)
                self._note_departure(peer)
            self._note_change()
        elif peer is None and remote.record.status.state == WORKER_STATE_READY:
            peer = Peer(remote)
            self.by_incarnation[incarnation] = peer
            self.is_aggregated = False
            self._tasks.create_task(self._pair_until_it_leaves(peer))
            self._note_change()
        elif peer and not remote.is_reachable:
            self._suspend(peer, UNREACHABLE)

    def _note_departure(self, peer: Peer) -> None:
        has_drained = peer.remote.record.status.state == WORKER_STATE_DRAINING
        if has_drained and not self.by_incarnation:
            self.is_aggregated = True
            log.info("computing prompts here, since the last prefill worker has drained")

    def _suspend(self, peer: Peer, reason: str) -> None:
        if peer.paired and not peer.suspended.is_set():
            peer.suspended.set()
            self._set_error(peer, reason)

    def _set_error(self, peer: Peer, error: str) -> None:
        if error and error not in (peer.pairing.error, UNREACHABLE):
            log.warning("not using %s until a test read passes: %s", peer.info.id, error)
        peer.pairing.error = error
        self._note_change()

    def _note_change(self) -> None:
        self.changed.set()
        self._lifecycle.note_change()

    async def _pair_until_it_leaves(self, peer: Peer) -> None:
        pairing = self._tasks.create_task(self._stay_paired(peer))
        await asyncio.wait([peer.left])
        pairing.cancel()
        if peer.paired:
            peer.paired.connection.close()

    async def _stay_paired(self, peer: Peer) -> None:
        await self._retry(peer, self._handshake)
        while await peer.suspended.wait():
            await asyncio.sleep(peer.breaker.pause_left_s(time.monotonic()))
            await self._retry(peer, self._test_reads)
            peer.suspended.clear()
            log.info("using %s again", peer.info.id)

    async def _retry(self, peer: Peer, check: Callable[[Peer], Awaitable[None]]) -> None:
        """Repeats the check until it passes. Meanwhile the pairing shows its latest error."""
        backoff = Backoff(FIRST_RETRY_S, LONGEST_RETRY_S)
        while True:
            try:
                await check(peer)
            except grpc.aio.AioRpcError as failure:
                error = failure.details() or failure.code().name
            except TransportError as failure:
                error = str(failure)
            else:
                self._set_error(peer, "")
                return
            if error != peer.pairing.error:
                self._set_error(peer, error)
            await asyncio.sleep(backoff.next_pause_s())

    async def _test_reads(self, peer: Peer) -> None:
        if peer.paired and peer.remote.is_reachable:
            await peer.paired.connection.test(self._timeout_s)
        if not peer.remote.is_reachable:
            raise TransportError(UNREACHABLE)

    async def _handshake(self, peer: Peer) -> None:
        """A refusal is an answer too, so it is recorded and not raised."""
        try:
            peer.paired = await shake_hands(
                peer.remote.channel,
                peer.info,
                self._info,
                self._replicas,
                self._timeout_s,
                self._fallbacks,
            )
        except MismatchError as error:
            peer.pairing.mismatches.extend(error.mismatches)
            if self._lifecycle.established:  # A new worker may be about to exit with this message.
                log.warning("%s", refusals.explain(peer.info.id, self._info.id, error.mismatches))
            return
        connection = peer.paired.connection
        terms = connection.plan.terms
        peer.pairing.MergeFrom(Pairing(transport=connection.transport, terms=terms))
        self._lifecycle.established = True
        log.info(
            "paired with %s over %s: %s", peer.info.id, connection.transport, describe_terms(terms)
        )
