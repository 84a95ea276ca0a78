"""The decode worker: pairs with prefill workers, and answers the gateway."""

import asyncio
import logging

from pdmesh.config.settings import DecodeSettings
from pdmesh.errors import Code, RefusedError, RequestError, RestartError, invalid
from pdmesh.handoff import refusals
from pdmesh.handoff.receiver import Timeouts
from pdmesh.rpc.status import Context, abort
from pdmesh.tasks import together, until
from pdmesh.telemetry import tracing
from pdmesh.transport.base import TransportError
from pdmesh.v1 import decode_pb2, decode_pb2_grpc
from pdmesh.v1.worker_pb2 import (
    ROLE_DECODE,
    WORKER_STATE_STARTING,
    Pairing,
)
from pdmesh.worker.worker import Worker

from .answer import Answer, Sources
from .feeds import Feed, Feeds, Outlet
from .peers import Peers

log = logging.getLogger(__name__)

QUARANTINE_CAP = 0.5
"""Share of the pool. Only closing its connections, by exiting, gets such pages back."""
MEASURE_BYTES = 16 << 20


class DecodeWorker(Worker, decode_pb2_grpc.DecodeServicer):
    role = ROLE_DECODE
    service_file = decode_pb2.DESCRIPTOR

    def __init__(self, settings: DecodeSettings) -> None:
        super().__init__(settings)
        self._timeouts = Timeouts(settings.handoff_timeout_s, settings.transfer_timeout_s)
        self._feeds = Feeds()
        self._peers = Peers(self, settings)
        self._sources = Sources(
            self._peers, self._timeouts, settings.short_prompt_tokens, settings.hold_first_token
        )
        decode_pb2_grpc.add_DecodeServicer_to_server(self, self.rpc.server)

    def pairings(self) -> list[Pairing]:
        return [peer.pairing for peer in self._peers.by_incarnation.values()]

    async def serve(self) -> None:
        await together(self._peers.run(), self._follow_peers(), self._watch_quarantine())

    async def _follow_peers(self) -> None:
        """Becomes ready after the first handshakes, or exits if they are all refusals."""
        peers = self._peers
        while True:
            await peers.changed.wait()
            peers.changed.clear()
            if reason := refusals.refusal_of_decode(self.record(), peers.records):
                raise RefusedError(reason)
            # After a refusal it waits for peers that are still starting, which may refuse too.
            in_doubt = not self.status.established and any(p.mismatches for p in self.pairings())
            if self.status.state == WORKER_STATE_STARTING and peers.have_answered and not in_doubt:
                await self.become_ready()

    async def _watch_quarantine(self) -> None:
        """Drains and exits when reads that don't end have taken too much of the pool."""
        schedulers, checks_over = [lane.engine.scheduler for lane in self.lanes], 0
        allocators = [allocator for scheduler in schedulers for allocator in scheduler.allocators]
        while checks_over < 2:
            await asyncio.sleep(self._timeouts.read_s)
            over = any(a.quarantined > QUARANTINE_CAP * a.total for a in allocators)
            checks_over = checks_over + 1 if over else 0
        self.life.exit_error = RestartError("reads that never ended hold over half of a pool")
        self.life.drain.set()

    async def Generate(self, request: decode_pb2.DecodeGenerateRequest, context: Context) -> None:  # type: ignore[override]
        method, metadata = "pdmesh.v1.Decode/Generate", context.invocation_metadata()
        attributes = {"pdmesh.request_id": request.request_id}
        outlet = Outlet(self._feeds, request, context.write)
        try:
            with self.life.call():
                with tracing.rpc_server_span(method, metadata, attributes) as span:
                    self._check(request)
                    answer = Answer(self, self._sources, request, outlet, span)
                    self.status.established = True
                    try:
                        last = await answer.write()
                    finally:
                        outlet.leave_feed()
                await context.write(last)
        except RequestError as error:
            await abort(context, error)

    async def Follow(self, request: decode_pb2.FollowRequest, context: Context) -> None:  # type: ignore[override]
        async def end_with_worker(feed: Feed) -> None:
            await self.life.ended.wait()
            feed.end()

        try:
            with self._feeds.opened(request.feed) as feed:
                await until(feed.run(context.write), end_with_worker(feed))
        except RequestError as error:
            await abort(context, error)

    def _check(self, request: decode_pb2.DecodeGenerateRequest) -> None:
        self.check_meant(request.decode_incarnation)
        if request.max_tokens <= len(request.answer_token_ids):
            raise invalid("max_tokens", f"must be at least {len(request.answer_token_ids) + 1}")
        self.check_prompt(request.token_ids, len(request.token_ids) + request.max_tokens)
        if request.answer_token_ids:
            self.check_prompt(request.answer_token_ids, 0)

    async def MeasureLink(
        self, request: decode_pb2.MeasureLinkRequest, context: Context
    ) -> decode_pb2.MeasureLinkResponse:
        peer = self._peers.by_incarnation.get(request.prefill_incarnation)
        if peer is None or peer.connection is None:
            await abort(
                context, invalid("prefill_incarnation", "this worker is not paired with it")
            )
        size = min(MEASURE_BYTES, self.info.policy.staging_bytes, peer.info.policy.staging_bytes)
        try:
            num_bytes, duration_s = await asyncio.shield(peer.connection.measure(size))
        except TransportError as error:
            await abort(context, RequestError(Code.UNAVAILABLE, str(error)))
        return decode_pb2.MeasureLinkResponse(num_bytes=num_bytes, duration_s=duration_s)
