"""The prefill worker: answers handshakes, and drives the sending side of each handoff."""

import asyncio
import functools
import logging
import time
from collections.abc import AsyncIterator

from opentelemetry.trace import Span

from pdmesh.config.settings import PrefillSettings
from pdmesh.engine.sampling import Sampling
from pdmesh.engine.sequence import Kind, Sequence, next_arrival
from pdmesh.errors import Code, RefusedError, RequestError, invalid
from pdmesh.handoff import negotiation, refusals
from pdmesh.handoff.negotiation import MismatchError
from pdmesh.handoff.pairings import are_peers
from pdmesh.handoff.sender import Sender, wanted_from
from pdmesh.handoff.states import HandoffError
from pdmesh.kv.plan import Plan
from pdmesh.rpc.membership import Members
from pdmesh.rpc.status import Context, abort
from pdmesh.telemetry import tracing
from pdmesh.transport.base import TransportError
from pdmesh.v1 import prefill_pb2 as pb
from pdmesh.v1 import prefill_pb2_grpc
from pdmesh.v1.sampling_pb2 import Token
from pdmesh.v1.transport_pb2 import TransportEndpoint
from pdmesh.v1.worker_pb2 import ROLE_DECODE, ROLE_PREFILL
from pdmesh.worker import jobs
from pdmesh.worker.ranks import results
from pdmesh.worker.sending import Sending
from pdmesh.worker.worker import Worker

log = logging.getLogger(__name__)

REMEMBERED_PLANS = 1024

Requests = AsyncIterator[pb.PrefillRequest]


class PrefillWorker(Worker, prefill_pb2_grpc.PrefillServicer):
    role = ROLE_PREFILL
    service_file = pb.DESCRIPTOR

    def __init__(self, settings: PrefillSettings) -> None:
        super().__init__(settings)
        self.settings = settings
        self._agreed = functools.lru_cache(REMEMBERED_PLANS)(self._agree)
        prefill_pb2_grpc.add_PrefillServicer_to_server(self, self.rpc.server)

    async def serve(self) -> None:
        await self.become_ready()
        await self._await_first_agreement()

    async def _await_first_agreement(self) -> None:
        """Follows what decode workers report of their handshakes, and exits if all refuse."""
        changed = asyncio.Event()
        members = Members(
            self.settings.bootstrap, self.access, lambda *_: changed.set(), ROLE_DECODE
        )
        watch = asyncio.create_task(members.run())
        try:
            while not self.status.established:
                await changed.wait()
                changed.clear()
                records = members.records.values()
                decodes = [r for r in records if are_peers(self.info, r.info)]
                self.status.established |= any(
                    pairing.transport and pairing.prefill_incarnation == self.info.incarnation
                    for decode in decodes
                    for pairing in decode.status.pairings
                )
                if reason := refusals.refusal_of_prefill(self.record(), decodes):
                    raise RefusedError(reason)
        finally:
            watch.cancel()

    async def Handshake(
        self, request: pb.HandshakeRequest, context: Context
    ) -> pb.HandshakeResponse:
        try:
            self.check_meant(request.prefill_incarnation)
            plan = self._agreed(request.SerializeToString())
            endpoints = await self._endpoints(negotiation.common_transports(self.info, request))
        except MismatchError as error:
            return pb.HandshakeResponse(refusal=pb.Refusal(mismatches=error.mismatches))
        except RequestError as error:
            await abort(context, error)
        return pb.HandshakeResponse(agreement=pb.Agreement(endpoints=endpoints, terms=plan.terms))

    def _agree(self, handshake: bytes) -> Plan:
        return negotiation.agree(self.info, pb.HandshakeRequest.FromString(handshake))

    async def _endpoints(self, transports: list[str]) -> list[TransportEndpoint]:
        """Of every rank, for the first of the transports that starts on all."""
        ranks = [rank for lane in self.lanes for rank in lane.replica.ranks]
        for name in transports:
            try:
                return await results([rank.call("mover.endpoint", name) for rank in ranks])
            except TransportError:
                self.info.transports[:] = [other for other in self.info.transports if other != name]
        raise RequestError(Code.UNAVAILABLE, f"{', '.join(transports)} can't start on this worker")

    async def Prefill(self, request_iterator: Requests, context: Context) -> None:  # type: ignore[override]
        metadata = context.invocation_metadata()
        try:
            with tracing.rpc_server_span("pdmesh.v1.Prefill/Prefill", metadata) as span:
                request = await self._opening(request_iterator)
                span.set_attribute("pdmesh.request_id", request.request_id)
                try:
                    with self.life.call():
                        await self._hand_off(request, request_iterator, context, span)
                except HandoffError as error:
                    log.warning("gave up the handoff of %s: %s", request.request_id, error)
                    self.status.handoffs_failed += 1
                    raise RequestError(Code.ABORTED, str(error)) from None
                except MismatchError as error:
                    raise invalid("handshake", f"it is refused over {error}") from None
        except RequestError as error:
            await abort(context, error)

    async def _opening(self, requests: Requests) -> pb.OpenHandoff:
        try:
            async with asyncio.timeout(self.settings.hold_timeout_s):
                message = await anext(requests)
        except (StopAsyncIteration, TimeoutError):
            message = pb.PrefillRequest()
        if not message.HasField("open"):
            raise invalid("open", "must be the first message")
        self.check_meant(message.open.handshake.prefill_incarnation)
        self.check_prompt(message.open.token_ids, len(message.open.token_ids))
        return message.open

    async def _hand_off(
        self, request: pb.OpenHandoff, requests: Requests, context: Context, span: Span
    ) -> None:
        plan = self._agreed(request.handshake.SerializeToString())
        tokens, sampling = list(request.token_ids), Sampling.from_proto(request.sampling)
        peer, timeout_s = request.decode_incarnation or context.peer(), self.settings.hold_timeout_s
        sequence = Sequence(tokens, sampling, 1, Kind.SENT, peer=peer, salt=request.cache_salt)
        sequence.is_resumed, sequence.arrival = request.is_resumed, next_arrival(request.is_resumed)
        sequence.from_tokens = wanted_from(plan, len(tokens), request.from_tokens)
        lane = self.lane(request.replica if request.HasField("replica") else None)
        if sampling.answer_start > len(tokens):
            raise invalid("sampling.answer_start", "is beyond the prompt")
        sequence.request_id, queued_at = request.request_id, time.monotonic()
        await self.prepare_sampling(sampling, lane)
        self.status.established = True

        async def progress() -> tuple[int, Token | None]:
            step = await job.progress()
            jobs.trace_chunk(step, span)
            return step.work.end, next(iter(step.tokens), None)

        async def send(reply: pb.PrefillResponse) -> None:
            if reply.HasField("first_token"):
                reply.queued_s = queued_s
            try:
                async with asyncio.timeout(timeout_s):
                    await context.write(reply)
            except TimeoutError:
                sender.fail("the decode worker stopped listening")

        async with jobs.admitted(lane.engine, sequence, "prefill.queue", span) as job:
            num_tokens, queued_s = sequence.num_prompt_tokens, time.monotonic() - queued_at
            sender = Sender(plan, sequence.pages, num_tokens, sequence.from_tokens, timeout_s)
            span.set_attribute("pdmesh.cached_tokens", sequence.num_cached)
            for reply in sender.on_cached(sequence.num_cached):
                await send(reply)
            await Sending(sender, plan, lane.replica, peer, span).run(progress, requests, send)
