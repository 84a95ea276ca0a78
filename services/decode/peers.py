"""A decode worker's prefill peers: the handshake with each, and the connection that it yields."""

import asyncio
import logging

import grpc

from pdmesh.handoff import negotiation, refusals
from pdmesh.handoff.pairings import are_peers, describe_terms, is_fake
from pdmesh.rpc.membership import Members
from pdmesh.rpc.options import CHANNEL_OPTIONS
from pdmesh.transport.base import TransportError
from pdmesh.v1.prefill_pb2 import HandshakeRequest
from pdmesh.v1.prefill_pb2_grpc import PrefillStub
from pdmesh.v1.worker_pb2 import ROLE_PREFILL, WORKER_STATE_READY, Pairing, WorkerInfo, WorkerRecord
from pdmesh.worker.connection import Connection
from pdmesh.worker.worker import Worker

log = logging.getLogger(__name__)

FIRST_RETRY_S = 0.25
LONGEST_RETRY_S = 10.0


class Peer:
    """One incarnation of a prefill worker."""

    def __init__(self, info: WorkerInfo) -> None:
        self.info = info
        self.channel = grpc.aio.insecure_channel(info.address, CHANNEL_OPTIONS)
        self.stub = PrefillStub(self.channel)
        self.pairing = Pairing(prefill_id=info.id, prefill_incarnation=info.incarnation)
        self.connection: Connection | None = None
        self.handshake: HandshakeRequest | None = None
        """These two are set once the test reads have passed."""
        self.left: asyncio.Future[None] = asyncio.Future()

    @property
    def has_answered(self) -> bool:
        return bool(self.pairing.transport or self.pairing.mismatches or self.pairing.error)


class Peers:
    def __init__(self, worker: Worker, bootstrap: str, timeout_s: float) -> None:
        self._worker = worker
        self._timeout_s = timeout_s
        self._tasks = asyncio.TaskGroup()
        self._members = Members(bootstrap, self._on_member, ROLE_PREFILL)
        self.by_incarnation: dict[str, Peer] = {}
        self.ever_had_one = False
        self.changed = asyncio.Event()

    async def run(self) -> None:
        async with self._tasks:
            self._tasks.create_task(self._members.run())
            await self._members.synced.wait()
            self.changed.set()

    @property
    def records(self) -> list[WorkerRecord]:
        """Every prefill worker that this one should pair with, starting ones included."""
        return list(filter(self._is_peer, self._members.records.values()))

    def _is_peer(self, record: WorkerRecord) -> bool:
        ours = self._worker.info
        return are_peers(ours, record.info) and not is_fake(ours)

    @property
    def have_answered(self) -> bool:
        peers = self.by_incarnation.values()
        return self._members.synced.is_set() and all(peer.has_answered for peer in peers)

    def _on_member(self, incarnation: str, record: WorkerRecord | None) -> None:
        if record is None:
            if peer := self.by_incarnation.pop(incarnation, None):
                peer.left.set_result(None)
        elif (
            incarnation not in self.by_incarnation
            and record.status.state == WORKER_STATE_READY
            and self._is_peer(record)
        ):
            self.ever_had_one = True
            peer = self.by_incarnation[incarnation] = Peer(record.info)
            self._tasks.create_task(self._keep(peer))
        else:
            return
        self._note_change()

    def _note_change(self) -> None:
        self.changed.set()
        self._worker.registration.touch()

    async def _keep(self, peer: Peer) -> None:
        pairing = self._tasks.create_task(self._pair(peer))
        await asyncio.wait([peer.left])
        pairing.cancel()
        if peer.connection:
            peer.connection.close()
        await peer.channel.close(grace=1.0)  # Its handoffs see `left`, and end first.

    async def _pair(self, peer: Peer) -> None:
        """Tries until the peer agrees or refuses."""
        pause_s = FIRST_RETRY_S
        while True:
            try:
                await self._handshake(peer)
                error = ""
            except grpc.aio.AioRpcError as failure:
                error = failure.details() or failure.code().name
            except TransportError as failure:
                error = str(failure)
            if error and error != peer.pairing.error:
                log.warning(
                    "the handshake with %s failed, and will be retried: %s", peer.info.id, error
                )
            peer.pairing.error = error
            self._note_change()
            if not error:
                return
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, LONGEST_RETRY_S)

    async def _handshake(self, peer: Peer) -> None:
        """Offers each transport in turn, until one passes its test reads."""
        worker = self._worker
        offered = list(worker.info.transports)
        while True:
            request = negotiation.handshake_request(worker.info, peer.info.incarnation, offered)
            reply = await peer.stub.Handshake(request, timeout=self._timeout_s)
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
