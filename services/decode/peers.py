"""A decode worker's prefill peers: the handshake with each, and the connection that it yields."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

import grpc

from pdmesh.config.settings import DecodeSettings
from pdmesh.handoff import negotiation, refusals
from pdmesh.handoff.pairings import are_peers, describe_terms, is_fake
from pdmesh.rpc.breaker import FIRST_PAUSE_S, Breaker
from pdmesh.rpc.options import Heartbeat
from pdmesh.rpc.roster import Contact, Roster
from pdmesh.tasks import together
from pdmesh.transport.base import TransportError
from pdmesh.v1.prefill_pb2 import HandshakeRequest
from pdmesh.v1.prefill_pb2_grpc import PrefillStub
from pdmesh.v1.worker_pb2 import ROLE_PREFILL, WORKER_STATE_READY, Pairing, WorkerRecord
from pdmesh.worker.connection import Connection
from pdmesh.worker.worker import Worker

log = logging.getLogger(__name__)

LONGEST_RETRY_S = 1.0
UNREACHABLE = "it can't be reached"


class Peer:
    """One incarnation of a prefill worker."""

    def __init__(self, contact: Contact) -> None:
        self.contact = contact
        self.info = info = contact.record.info
        self.pairing = Pairing(prefill_id=info.id, prefill_incarnation=info.incarnation)
        self.connection: Connection | None = None
        self.handshake: HandshakeRequest | None = None
        """These two are set once the test reads have passed."""
        self.left: asyncio.Future[None] = asyncio.Future()
        self.breaker = Breaker()
        self.in_doubt = asyncio.Event()
        """Set while it must pass a test read before it is used again."""

    @property
    def has_answered(self) -> bool:
        return bool(self.pairing.transport or self.pairing.mismatches or self.pairing.error)

    @property
    def is_usable(self) -> bool:
        is_ready = self.contact.record.status.state == WORKER_STATE_READY
        return is_ready and self.connection is not None and not self.pairing.error


class Peers:
    def __init__(self, worker: Worker, settings: DecodeSettings) -> None:
        self._worker = worker
        self._timeout_s = settings.handshake_timeout_s
        self._tasks = asyncio.TaskGroup()
        heartbeat = Heartbeat(settings.heartbeat_s, settings.heartbeat_timeout_s)
        self._roster = Roster(
            settings.bootstrap,
            worker.access,
            heartbeat,
            self._on_contact,
            ROLE_PREFILL,
            self._is_peer,
        )
        self.by_incarnation: dict[str, Peer] = {}
        self.ever_had_one = False
        self.changed = asyncio.Event()

    async def run(self) -> None:
        await together(self._keep_peers(), self._roster.run())

    async def _keep_peers(self) -> None:
        async with self._tasks:
            await self._roster.synced.wait()
            self.changed.set()
            await asyncio.Future()

    @property
    def records(self) -> list[WorkerRecord]:
        """Every prefill worker that this one should pair with, starting ones included."""
        return [contact.record for contact in self._roster.contacts.values()]

    def _is_peer(self, record: WorkerRecord) -> bool:
        ours = self._worker.info
        return are_peers(ours, record.info) and not is_fake(ours)

    @property
    def have_answered(self) -> bool:
        peers = self.by_incarnation.values()
        return self._roster.synced.is_set() and all(peer.has_answered for peer in peers)

    def _on_contact(self, incarnation: str, contact: Contact | None) -> None:
        peer = self.by_incarnation.get(incarnation)
        if contact is None:
            if peer:
                self.by_incarnation.pop(incarnation).left.set_result(None)
            self._note_change()
        elif peer is None and contact.record.status.state == WORKER_STATE_READY:
            self.ever_had_one = True
            peer = self.by_incarnation[incarnation] = Peer(contact)
            self._tasks.create_task(self._keep(peer))
            self._note_change()
        elif peer and not contact.is_reachable:
            self._doubt(peer, UNREACHABLE)

    def on_failure(self, peer: Peer, reason: str, has_hung: bool) -> None:
        """A handoff failed. After a read that hangs, the next would only wait behind it."""
        now = time.monotonic()
        peer.breaker.on_failure(now)
        if has_hung or peer.breaker.pause_left_s(now):
            self._doubt(peer, reason)

    def _doubt(self, peer: Peer, reason: str) -> None:
        if peer.connection and not peer.in_doubt.is_set():
            peer.in_doubt.set()
            self._set_error(peer, reason)

    def _set_error(self, peer: Peer, error: str) -> None:
        if error and error not in (peer.pairing.error, UNREACHABLE):
            log.warning("not using %s until a test read passes: %s", peer.info.id, error)
        peer.pairing.error = error
        self._note_change()

    def _note_change(self) -> None:
        self.changed.set()
        self._worker.note_change()

    async def _keep(self, peer: Peer) -> None:
        pairing = self._tasks.create_task(self._pair(peer))
        await asyncio.wait([peer.left])
        pairing.cancel()
        if peer.connection:
            peer.connection.close()

    async def _pair(self, peer: Peer) -> None:
        await self._until_it_passes(peer, self._handshake)
        while await peer.in_doubt.wait():
            await asyncio.sleep(peer.breaker.pause_left_s(time.monotonic()))
            await self._until_it_passes(peer, self._test)
            peer.in_doubt.clear()
            log.info("using %s again", peer.info.id)

    async def _until_it_passes(self, peer: Peer, check: Callable[[Peer], Awaitable[None]]) -> None:
        pause_s = FIRST_PAUSE_S
        while True:
            try:
                await check(peer)
                error = ""
            except grpc.aio.AioRpcError as failure:
                error = failure.details() or failure.code().name
            except TransportError as failure:
                error = str(failure)
            if not error or error != peer.pairing.error:
                self._set_error(peer, error)
            if not error:
                return
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, LONGEST_RETRY_S)

    async def _test(self, peer: Peer) -> None:
        if peer.connection and peer.contact.is_reachable:
            await peer.connection.test(self._timeout_s)
        if not peer.contact.is_reachable:
            raise TransportError(UNREACHABLE)

    async def _handshake(self, peer: Peer) -> None:
        """Offers each transport in turn, until one passes its test reads."""
        worker = self._worker
        offered = list(worker.info.transports)
        while True:
            request = negotiation.handshake_request(worker.info, peer.info.incarnation, offered)
            stub = PrefillStub(peer.contact.channel)
            reply = await stub.Handshake(request, timeout=self._timeout_s)
            try:
                if reply.refusal.mismatches:
                    raise negotiation.MismatchError(reply.refusal.mismatches)
                plan = negotiation.agree(peer.info, request)
            except negotiation.MismatchError as error:
                peer.pairing.mismatches.extend(error.mismatches)
                if worker.status.established:  # Otherwise it may be about to exit with this.
                    log.warning(
                        "%s", refusals.explain(peer.info.id, worker.info.id, error.mismatches)
                    )
                return
            endpoints = reply.agreement.endpoints
            names = {endpoint.transport for endpoint in endpoints}
            complete = len(endpoints) == peer.info.num_replicas * len(plan.sources)
            if not (
                complete
                and len(names) == 1
                and names <= {*offered}
                and reply.agreement.terms == plan.terms
            ):
                raise TransportError("it agreed to something that wasn't offered")
            (name,) = names
            connection = Connection([lane.replica for lane in worker.lanes], plan, name)
            try:
                await connection.open(endpoints, self._timeout_s)
            except TransportError as error:
                offered.remove(name)
                if not set(offered) & set(peer.info.transports):
                    raise
                log.warning("not using %s with %s: %s", name, peer.info.id, error)
                worker.fallbacks["transport"] += 1
                continue
            peer.connection, peer.handshake = connection, request
            peer.pairing.MergeFrom(Pairing(transport=name, terms=plan.terms))
            worker.status.established = True
            log.info("paired with %s over %s: %s", peer.info.id, name, describe_terms(plan.terms))
            return
