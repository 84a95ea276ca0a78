"""The prefill worker: answers handshakes, and drives the sending side of each handoff."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator

import torch
from opentelemetry.trace import Span, SpanKind

from pdmesh.config.settings import PrefillSettings
from pdmesh.engine.engine import Job
from pdmesh.engine.sequence import Kind, Sampling, Sequence
from pdmesh.errors import Code, RefusedError, RequestError, invalid
from pdmesh.handoff import negotiation
from pdmesh.handoff.sender import Sender
from pdmesh.handoff.states import HandoffError, Phase
from pdmesh.rpc.membership import Members
from pdmesh.rpc.status import Context, abort
from pdmesh.telemetry import tracing
from pdmesh.transport.base import TransportError
from pdmesh.v1 import prefill_pb2 as pb
from pdmesh.v1 import prefill_pb2_grpc
from pdmesh.v1.worker_pb2 import ROLE_DECODE, ROLE_PREFILL
from pdmesh.worker import jobs
from pdmesh.worker.worker import PROBE_BYTES, Worker

log = logging.getLogger(__name__)

Requests = AsyncIterator[pb.PrefillRequest]


class PrefillWorker(Worker, prefill_pb2_grpc.PrefillServicer):
    role = ROLE_PREFILL
    service_file = pb.DESCRIPTOR

    def __init__(self, settings: PrefillSettings) -> None:
        super().__init__(settings)
        self.settings = settings
        self._probe_bytes = os.urandom(PROBE_BYTES)
        prefill_pb2_grpc.add_PrefillServicer_to_server(self, self.rpc.server)

    async def serve(self) -> None:
        self.probe[:PROBE_BYTES] = torch.tensor(list(self._probe_bytes), dtype=torch.uint8)
        await self.become_ready()
        await self._await_first_agreement()

    async def _await_first_agreement(self) -> None:
        """Follows what decode workers report of their handshakes, and exits if all refuse."""
        changed = asyncio.Event()
        members = Members(self.settings.bootstrap, lambda *_: changed.set(), ROLE_DECODE)
        watch = asyncio.create_task(members.run())
        try:
            while not self.status.established:
                await changed.wait()
                changed.clear()
                records = members.records.values()
                decodes = [r for r in records if negotiation.are_peers(self.info, r.info)]
                self.status.established |= any(
                    pairing.transport and pairing.prefill_incarnation == self.info.incarnation
                    for decode in decodes
                    for pairing in decode.status.pairings
                )
                if reason := negotiation.refusal_of_prefill(self.record(), decodes):
                    raise RefusedError(reason)
        finally:
            watch.cancel()

    async def Handshake(
        self, request: pb.HandshakeRequest, context: Context
    ) -> pb.HandshakeResponse:
        try:
            self.check_meant(request.prefill_incarnation)
            if mismatches := negotiation.find_mismatches(self.info, request):
                return pb.HandshakeResponse(refusal=pb.Refusal(mismatches=mismatches))
            names = negotiation.common_transports(self.info, request)
            transport = await asyncio.to_thread(self.transports.first, names)
        except TransportError as error:
            self.info.transports[:] = self.transports.names
            await abort(context, RequestError(Code.UNAVAILABLE, str(error)))
        except RequestError as error:
            await abort(context, error)
        agreement = pb.Agreement(
            endpoint=transport.endpoint(),
            geometry=self.geometry.to_proto(),
            probe=self._probe_bytes,
        )
        return pb.HandshakeResponse(agreement=agreement)

    async def Prefill(self, request_iterator: Requests, context: Context) -> None:  # type: ignore[override]
        parent = tracing.from_metadata(context.invocation_metadata())
        try:
            with tracing.span("pdmesh.v1.Prefill/Prefill", parent, kind=SpanKind.SERVER) as span:
                request = await self._opening(request_iterator)
                span.set_attribute("pdmesh.request_id", request.request_id)
                sequence = Sequence(
                    list(request.token_ids),
                    Sampling.from_proto(request.sampling),
                    max_new_tokens=1,
                    kind=Kind.SENT,
                    peer=request.decode_incarnation or context.peer(),
                )
                async with jobs.admitted(self.engine, sequence, "prefill.queue", span) as job:
                    await self._send(job, request.kv_from_token, request_iterator, context, span)
        except HandoffError as error:
            log.warning("gave up the handoff of %s: %s", request.request_id, error)
            self.status.handoffs_failed += 1
            await abort(context, RequestError(Code.UNAVAILABLE, str(error)))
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
        self.check_meant(message.open.prefill_incarnation)
        self.check_prompt(message.open.token_ids, len(message.open.token_ids))
        self.status.established = True
        return message.open

    async def _send(
        self, job: Job, from_token: int, requests: Requests, context: Context, span: Span
    ) -> None:
        sequence, timeout_s = job.sequence, self.settings.hold_timeout_s
        sender = Sender(
            self.geometry, sequence.pages, sequence.num_prompt_tokens, from_token, timeout_s
        )
        computed = asyncio.ensure_future(job.progress.get())
        heard = asyncio.ensure_future(anext(requests, None))
        try:
            while sender.phase is Phase.OPEN:
                await asyncio.wait(
                    [computed, heard],
                    timeout=sender.deadline and sender.deadline - time.monotonic(),
                    return_when=asyncio.FIRST_COMPLETED,
                )
                now, replies = time.monotonic(), []
                sender.check(now)
                if computed.done():
                    progress = computed.result()
                    jobs.trace_chunk(progress, span)
                    replies = sender.on_computed(progress.work.end, progress.token, now)
                    computed = asyncio.ensure_future(job.progress.get())
                elif heard.done():
                    if (message := heard.result()) is None:
                        return  # The decode worker no longer wants it.
                    replies = sender.on_message(message, now)
                    heard = asyncio.ensure_future(anext(requests, None))
                async with asyncio.timeout(timeout_s):
                    for reply in replies:
                        await context.write(reply)
        except TimeoutError:
            sender.fail("the decode worker stopped listening")
        finally:
            computed.cancel()
            heard.cancel()
