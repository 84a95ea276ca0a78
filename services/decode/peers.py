"""A decode worker's prefill peers: the handshake with each, and the link that it yields."""

import asyncio
import logging

import grpc
import numpy as np

from pdmesh.handoff import negotiation
from pdmesh.kv.allocator import PageAllocator
from pdmesh.kv.geometry import Geometry
from pdmesh.kv.plan import Ranges
from pdmesh.rpc.membership import Members
from pdmesh.rpc.options import CHANNEL_OPTIONS
from pdmesh.transport.base import Link, TransportError
from pdmesh.v1.prefill_pb2 import Agreement
from pdmesh.v1.prefill_pb2_grpc import PrefillStub
from pdmesh.v1.worker_pb2 import ROLE_PREFILL, WORKER_STATE_READY, Pairing, WorkerInfo, WorkerRecord
from pdmesh.worker.worker import PROBE_BYTES, PROBE_REGION_BYTES, Worker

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
        self.link: Link | None = None
        """Set once a test read has passed."""
        self.geometry: Geometry | None = None
        self.left: asyncio.Future[None] = asyncio.Future()

    @property
    def has_answered(self) -> bool:
        return bool(self.pairing.transport or self.pairing.mismatches or self.pairing.error)


class Peers:
    def __init__(self, worker: Worker, bootstrap: str, timeout_s: float) -> None:
        self._worker = worker
        self._timeout_s = timeout_s
        self._probe_slots = PageAllocator(PROBE_REGION_BYTES // PROBE_BYTES)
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
        ours = self._worker.info
        return [r for r in self._members.records.values() if negotiation.are_peers(ours, r.info)]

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
            and negotiation.are_peers(self._worker.info, record.info)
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
        if peer.link:
            peer.link.close()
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
        """Offers each transport in turn, until one passes its test read."""
        worker = self._worker
        offered = worker.transports.names
        while True:
            request = negotiation.handshake_request(worker.info, peer.info.incarnation, offered)
            reply = await peer.stub.Handshake(request, timeout=self._timeout_s)
            if reply.refusal.mismatches:
                peer.pairing.mismatches.extend(reply.refusal.mismatches)
                if worker.status.established:  # Otherwise it may be about to exit with this.
                    reason = negotiation.explain(
                        peer.info.id, worker.info.id, peer.pairing.mismatches
                    )
                    log.warning("%s", reason)
                return
            name = reply.agreement.endpoint.transport
            if name not in offered or reply.agreement.geometry != worker.geometry.to_proto():
                raise TransportError("it agreed to something that wasn't offered")
            try:
                peer.link = await self._tested_link(reply.agreement)
            except TransportError as error:
                offered = [other for other in offered if other != name]
                if not set(offered) & set(peer.info.transports):
                    raise
                log.warning("not using %s with %s: %s", name, peer.info.id, error)
                worker.fallbacks["transport"] += 1
                continue
            peer.geometry = Geometry.from_proto(reply.agreement.geometry)
            peer.pairing.transport = name
            worker.status.established = True
            log.info("paired with %s over %s", peer.info.id, name)
            return

    async def _tested_link(self, agreement: Agreement) -> Link:
        endpoint = agreement.endpoint
        transport = await asyncio.to_thread(self._worker.transports.first, [endpoint.transport])
        link = transport.link(endpoint)
        try:
            if await self._read_probe(link) != agreement.probe:
                raise TransportError("the test read returned the wrong bytes")
        except BaseException:
            link.close()
            raise
        return link

    async def _read_probe(self, link: Link) -> bytes:
        if not self._probe_slots.free:
            raise TransportError("too many test reads are outstanding")
        slots = self._probe_slots.allocate(1)
        start, region = slots[0] * PROBE_BYTES, len(self._worker.geometry.groups)
        landing = self._worker.probe[start : start + PROBE_BYTES].zero_()
        ranges = Ranges(region, region, np.array([0]), np.array([start]), np.array([PROBE_BYTES]))
        read = asyncio.wrap_future(link.read([ranges]))

        def release(_: object) -> None:
            read.exception()  # Marks a late failure as seen.
            self._probe_slots.release(slots)

        try:
            await asyncio.wait([read], timeout=self._timeout_s)
            if not read.done():
                raise TransportError(f"the test read took over {self._timeout_s:g} s")
            read.result()
            return bytes(landing.tolist())
        finally:
            read.add_done_callback(release)  # The slot is taken until the read really ends.
