"""Serves the gRPC Inference service."""

import asyncio
import logging
import traceback
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial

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
from ..telemetry.metrics import Metrics
from . import jobs

log = logging.getLogger(__name__)

SERVICE = "pdmesh.v1.Inference"
PROMPT_UPLOAD_S = 1.0
"""gRPC doesn't say how much of a message has come. One that takes longer counts as the largest."""

Method = Callable[[Context, Reservation], Awaitable[None]]


class InferenceService:
    def __init__(
        self,
        auth: GatewayAuth,
        generate: pipeline.Generate,
        intake: Intake,
        metrics: Metrics,
        client_timeout_s: float,
    ) -> None:
        self._auth = auth
        self._generate = generate
        self._intake = intake
        self._metrics = metrics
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
        }
        handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            name: grpc.stream_stream_rpc_method_handler(partial(self._serve, method))
            for name, method in methods.items()
        }
        handlers["ListModels"] = grpc.stream_unary_rpc_method_handler(self._list_models)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])

    async def _serve(self, method: Method, _: object, context: Context) -> None:
        """Ends a failed call with a typed error. gRPC would send an exception's own text."""
        try:
            tenant = self._auth.check_client(authorization_in(context.invocation_metadata()))
            with self._intake.admission.reserving(tenant) as reservation:
                await method(context, reservation)
        except RequestError as error:
            self._metrics.count_error(error)
            # gRPC keeps the error in a reference cycle, and its frames may have the message.
            traceback.clear_frames(error.__traceback__)
            await abort(context, error)
        except Exception:
            if not context.done():
                log.exception("a call failed")
            reason = "the gateway failed; its log has the cause"
            await abort(context, RequestError(Code.INTERNAL, reason))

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

    async def _generate_answers(self, context: Context, reservation: Reservation) -> None:
        with tracing.rpc_server_span(f"{SERVICE}/Generate", context.invocation_metadata()) as span:
            data = await self._receive(context, reservation)
            with self._intake.admission.admitted(reservation):
                prepare = partial(jobs.prepare, reservation.tenant)
                prepared = await self._intake.read(prepare, data, reservation)
                is_first = True
                async with aclosing(self._generate(prepared, reservation, span, None)) as outputs:
                    async for output in outputs:
                        if is_first:
                            is_first = False
                            output.request_id = prepared.request.id
                            output.trace_id = tracing.trace_id(span)
                        await self._write(context, output.SerializeToString())

    async def _write(self, context: Context, message: bytes) -> None:
        try:
            async with asyncio.timeout(self._client_timeout_s):
                await context.write(message)
        except TimeoutError:
            reason = "the client stopped reading (client_timeout_s)"
            raise RequestError(Code.ABORTED, reason) from None

    async def _list_models(self, _: object, context: Context) -> bytes:
        models = [
            pb.Model(id=model.model_name, context_length=model.served_context_length)
            for model in self._intake.catalog().models
        ]
        return pb.ListModelsResponse(models=models).SerializeToString()

    async def _respond(
        self,
        respond: Callable[[Data, Catalog], bytes],
        context: Context,
        reservation: Reservation,
    ) -> None:
        """Work such as tokenizing is admitted like one answer."""
        data = await self._receive(context, reservation)
        with self._intake.admission.admitted(reservation):
            response = await self._intake.read(respond, data, reservation)
            reservation.hold_reply(len(response))
        await self._write(context, response)
