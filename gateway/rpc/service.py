"""Serves the gRPC Inference service."""

import asyncio
import logging
import traceback
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial
from urllib.parse import unquote

import grpc

from pdmesh.errors import Code, RequestError
from pdmesh.rpc.auth import authorization_in
from pdmesh.rpc.status import Context, abort
from pdmesh.telemetry import tracing
from pdmesh.v1 import inference_pb2 as pb

from .. import pipeline
from ..auth import GatewayAuth
from ..catalog import Catalog
from ..intake import Intake
from ..limits import MAX_BODY_BYTES, Data
from ..quotas import Reservation
from ..telemetry.access_log import AccessLog
from ..telemetry.metrics import Metrics
from ..telemetry.request_records import REQUEST_ID_HEADER, RequestRecord
from . import jobs

log = logging.getLogger(__name__)

SERVICE = "pdmesh.v1.Inference"
PROMPT_UPLOAD_S = 1.0
"""gRPC doesn't say how much of a message has come. One that takes longer counts as the largest."""

Method = Callable[[Context, RequestRecord, str], Awaitable[None]]
"""Its last argument is the caller's tenant."""


class InferenceService:
    def __init__(
        self,
        auth: GatewayAuth,
        generate: pipeline.Generate,
        intake: Intake,
        metrics: Metrics,
        access_log: AccessLog,
        client_timeout_s: float,
    ) -> None:
        self._auth = auth
        self._generate = generate
        self._intake = intake
        self._metrics = metrics
        self._access_log = access_log
        self._client_timeout_s = client_timeout_s

    def add_to(self, server: grpc.aio.Server) -> None:
        """Each method reads its one message itself, as bytes, from what it takes for a stream.

        With the generated stubs, gRPC would wait for a message for ever, before admission, and
        then parse it on the event loop. Clients see no difference.
        """
        methods: dict[str, Method] = {
            "Generate": self._generate_answers,
            "Tokenize": partial(self._respond, jobs.tokenize),
            "Detokenize": partial(self._respond, jobs.detokenize),
            "ListModels": self._list_models,
        }
        handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            name: grpc.stream_stream_rpc_method_handler(partial(self._serve, name, method))
            for name, method in methods.items()
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])

    async def _serve(self, name: str, method: Method, _: object, context: Context) -> None:
        """Checks the key here and not in an interceptor, so that a refusal is logged too."""
        metadata = context.invocation_metadata() or ()
        client_id = next((value for key, value in metadata if key == REQUEST_ID_HEADER), None)
        client = unquote(context.peer()).partition(":")[2]
        record = RequestRecord(f"{SERVICE}/{name}", client, client_id)
        with self._access_log.recording(record):
            try:
                await method(context, record, self._auth.check_client(authorization_in(metadata)))
                context.set_trailing_metadata([(REQUEST_ID_HEADER, record.id)])
                record.status = "OK"
            except RequestError as error:
                self._metrics.count_error(error)
                # gRPC keeps the error in a reference cycle, and its frames may have the message.
                traceback.clear_frames(error.__traceback__)
                await _fail(context, record, error)
            except Exception:
                # gRPC would send an exception's own text.
                if not context.done():
                    log.exception("a call failed")
                    reason = "the gateway failed; its log has the cause"
                    await _fail(context, record, RequestError(Code.INTERNAL, reason))
            finally:
                if record.status is None:
                    record.status = "CANCELLED"
                    record.on_cancel()

    async def _receive(self, context: Context, reservation: Reservation) -> bytearray:
        reading = asyncio.ensure_future(context.read())
        try:
            if not (await asyncio.wait([reading], timeout=PROMPT_UPLOAD_S))[0]:
                reservation.hold_body(MAX_BODY_BYTES, MAX_BODY_BYTES)
                await asyncio.wait([reading], timeout=self._client_timeout_s - PROMPT_UPLOAD_S)
            if not reading.done():
                reason = "the client was too slow to send its request (client_timeout_s)"
                raise RequestError(Code.ABORTED, reason)
        finally:
            reading.cancel()
        message = reading.result()
        if not isinstance(message, bytes):
            raise RequestError(Code.INVALID, "the call has no message")
        reservation.hold_body(len(message), len(message))
        return bytearray(message)

    async def _generate_answers(self, context: Context, record: RequestRecord, tenant: str) -> None:
        with (
            self._intake.admission.reserving(tenant) as reservation,
            tracing.rpc_server_span(record.route, context.invocation_metadata()) as span,
        ):
            record.reservation = reservation
            record.trace_id = tracing.trace_id(span)
            data = await self._receive(context, reservation)
            with self._intake.admission.admitted(reservation):
                prepare = partial(jobs.prepare, reservation.tenant)
                prepared = await self._intake.read(prepare, data, reservation)
                record.response_id = prepared.request.id
                is_first = True
                async with aclosing(self._generate(prepared, reservation, span, None)) as outputs:
                    async for output in outputs:
                        if is_first:
                            is_first = False
                            output.request_id = record.response_id
                            output.trace_id = record.trace_id
                        await self._write(context, output.SerializeToString())

    async def _write(self, context: Context, message: bytes) -> None:
        try:
            async with asyncio.timeout(self._client_timeout_s):
                await context.write(message)
        except TimeoutError:
            reason = "the client stopped reading (client_timeout_s)"
            raise RequestError(Code.ABORTED, reason) from None

    async def _list_models(self, context: Context, record: RequestRecord, tenant: str) -> None:
        models = [
            pb.Model(id=model.model_name, context_length=model.served_context_length)
            for model in self._intake.catalog().models
        ]
        await self._write(context, pb.ListModelsResponse(models=models).SerializeToString())

    async def _respond(
        self,
        respond: Callable[[Data, Catalog], bytes],
        context: Context,
        record: RequestRecord,
        tenant: str,
    ) -> None:
        """Work such as tokenizing is admitted like one answer."""
        with self._intake.admission.reserving(tenant) as reservation:
            record.reservation = reservation
            data = await self._receive(context, reservation)
            with self._intake.admission.admitted(reservation):
                response = await self._intake.read(respond, data, reservation)
                reservation.hold_reply(len(response))
            await self._write(context, response)


async def _fail(context: Context, record: RequestRecord, error: RequestError) -> None:
    record.on_error(error)
    record.status = error.code.value
    await abort(context, error, [(REQUEST_ID_HEADER, record.id)])
