"""Makes a client API's endpoints, with the auth, admission, tracing and streaming of them all."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any

from opentelemetry.trace import Span
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from pdmesh.errors import RequestError, invalid
from pdmesh.telemetry import tracing
from pdmesh.v1.inference_pb2 import GenerateResponse

from ..auth import GatewayAuth
from ..catalog import Catalog
from ..intake import Intake
from ..jobs import Refusal
from ..limits import MAX_REPLY_LOGPROBS
from ..pipeline import Backlog, Generate, Outputs
from ..quotas import Reservation
from ..request import Json, Request
from ..telemetry.metrics import Metrics
from ..telemetry.request_records import RequestRecord
from . import reply_writer
from .bodies import Handler, json_response, read_body
from .client_api import ClientApi, HttpFailure
from .recording import record_of
from .reply_writer import ParseBody, ReplyWriter, Respond
from .sender import ResponseSender, send_json

MAX_HELD_BYTES = 8192
"""A stream that is behind gathers about this much of its events into one write."""
# These give the size of a job that writes outputs as JSON.
SIZE_PER_LOGPROB = 4
OUTPUT_BYTES_PER_SIZE = 8


class Endpoints:
    """Every endpoint that this makes needs a client's API key, if the gateway has any."""

    def __init__(
        self, auth: GatewayAuth, intake: Intake, generate: Generate, metrics: Metrics
    ) -> None:
        self._auth = auth
        self._intake = intake
        self._generate = generate
        self._metrics = metrics

    def without_body(
        self, api: ClientApi, respond: Callable[[HttpRequest, Catalog], Json]
    ) -> Handler:
        async def endpoint(http: HttpRequest) -> Response:
            self._auth.check_client(api.authorization(http))
            return json_response(respond(http, self._intake.catalog()))

        return endpoint

    def with_body(self, api: ClientApi, respond: Respond) -> ASGIApp:
        """Makes an endpoint whose work, such as tokenizing, is admitted like one answer."""
        admission = self._intake.admission
        read = partial(reply_writer.write_response, respond)

        async def reply(data: bytearray, reservation: Reservation, send: Send) -> None:
            with admission.admitted(reservation):
                body = await self._intake.read(read, data, reservation)
                reservation.hold_reply(len(body))
            await send_json(send, body)

        async def endpoint(scope: Scope, receive: Receive, send: Send) -> None:
            http = HttpRequest(scope, receive)
            tenant = self._auth.check_client(api.authorization(http))
            with admission.reserving(tenant) as reservation:
                record_of(scope).reservation = reservation
                data = await read_body(http, reservation.hold_body)
                await _while_connected(reply(data, reservation, send), receive)

        return _RawEndpoint(endpoint)

    def generating(self, api: ClientApi, parse: ParseBody) -> ASGIApp:
        """Makes an endpoint that generates, for only as long as its client stays connected."""

        async def endpoint(scope: Scope, receive: Receive, send: Send) -> None:
            http = HttpRequest(scope, receive)
            tenant = self._auth.check_client(api.authorization(http))
            path = scope["path"]
            attributes = {
                "http.request.method": "POST",
                "http.route": path,
                "url.path": path,
                "url.scheme": scope["scheme"],
            }
            with (
                self._intake.admission.reserving(tenant) as reservation,
                tracing.server_span(f"POST {path}", http.headers.items(), attributes) as span,
            ):
                record = record_of(scope)
                record.reservation = reservation
                record.trace_id = tracing.trace_id(span)
                try:
                    data = await read_body(http, reservation.hold_body)
                except ClientDisconnect:
                    return
                sender = ResponseSender(http, send, span)
                reply = self._reply(api, parse, data, reservation, sender, span, record)
                await _while_connected(reply, receive)

        return _RawEndpoint(endpoint)

    async def _reply(
        self,
        api: ClientApi,
        parse: ParseBody,
        data: bytearray,
        reservation: Reservation,
        sender: ResponseSender,
        span: Span,
        record: RequestRecord,
    ) -> None:
        intake = self._intake
        prepare = partial(reply_writer.prepare, parse, reservation.tenant)
        try:
            with intake.admission.admitted(reservation):
                record.response_id, outcome = await intake.read(prepare, data, reservation)
                if isinstance(outcome, Refusal):
                    raise outcome.to_error()
                writer, prepared = outcome
                if writer.num_kept_bytes:
                    reservation.hold_reply(writer.num_kept_bytes)
                backlog = Backlog()
                async with aclosing(
                    self._generate(prepared, reservation, span, backlog)
                ) as outputs:
                    if writer.is_streamed:
                        ending = await self._stream(writer, outputs, backlog, reservation, sender)
                    else:
                        ending = await self._whole(writer, outputs, reservation)
        except RequestError as error:
            tracing.mark_failed(span, error)
            self._metrics.count_error(error)
            record.on_error(error)
            failure = HttpFailure.of(error)
            if sender.is_streaming:
                await sender.send_events(api.failure_events(failure, writer), is_last=True)
            else:
                await sender.send_response(api.error_response(failure))
            return
        if writer.is_streamed:
            await sender.send_events(ending, is_last=True)
        else:
            await sender.send_json(ending)

    async def _whole(
        self, writer: ReplyWriter, outputs: Outputs, reservation: Reservation
    ) -> bytes:
        """Returns the body. Until then the outputs are kept serialized, at a tenth of the size."""
        kept = []
        num_logprobs = 0
        async for output in outputs:
            num_logprobs += _num_logprobs(output, writer.request)
            if num_logprobs > MAX_REPLY_LOGPROBS:
                reason = f"a reply that isn't streamed may have at most {MAX_REPLY_LOGPROBS}"
                raise invalid("logprobs", reason)
            kept.append(output.SerializeToString())
            reservation.hold_reply(len(kept[-1]))
        size = _job_size(sum(map(len, kept)), num_logprobs)
        job = partial(reply_writer.write_whole, writer, kept)
        body = await self._intake.jobs.run(job, reservation.tenant, size)
        reservation.hold_reply(len(body))
        return body

    async def _stream(
        self,
        writer: ReplyWriter,
        outputs: Outputs,
        backlog: Backlog,
        reservation: Reservation,
        sender: ResponseSender,
    ) -> bytes:
        """Sends every output, and returns the events that close the stream."""
        request = writer.request
        has_small_outputs = not request.echo and (request.stream_interval or 1) == 1
        num_held_bytes = writer.num_kept_bytes
        async for output in outputs:
            if writer.num_kept_bytes > num_held_bytes:
                reservation.hold_reply(writer.num_kept_bytes - num_held_bytes)
                num_held_bytes = writer.num_kept_bytes
            if has_small_outputs:
                events = writer.events(output)
            else:
                serialized = output.SerializeToString()
                size = _job_size(len(serialized), _num_logprobs(output, request))
                job = partial(reply_writer.write_events, writer, serialized)
                changed, events = await self._intake.jobs.run(job, reservation.tenant, size)
                vars(writer).update(vars(changed))
            if sender.is_streaming and backlog.has_next and len(sender.held) < MAX_HELD_BYTES:
                sender.held += events
            else:
                await sender.send_events(events)
        return writer.closing_events()


def _num_logprobs(output: GenerateResponse, request: Request) -> int:
    num_tokens = len(output.prompt) + len(output.earlier_tokens)
    if output.HasField("token"):
        num_tokens += 1
    return num_tokens * request.logprobs_per_token


def _job_size(num_output_bytes: int, num_logprobs: int) -> int:
    return num_output_bytes // OUTPUT_BYTES_PER_SIZE + num_logprobs * SIZE_PER_LOGPROB


@dataclass(frozen=True)
class _RawEndpoint:
    """Starlette gives a function a parsed request, and gives an object the raw ASGI call."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)


async def _while_connected(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Cancels the work if the client disconnects, which is all that can follow its body."""
    working = asyncio.ensure_future(work)
    disconnect = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, disconnect], return_when=asyncio.FIRST_COMPLETED)
    finally:
        disconnect.cancel()
        working.cancel()
        await asyncio.wait([working])
    try:
        if not working.cancelled():
            working.result()
    finally:
        del working  # An error's traceback has this frame, and the cycle would keep the body.
