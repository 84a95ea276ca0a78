"""Serves the gRPC Inference service."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from pdmesh.errors import Code, RequestError
from pdmesh.rpc.auth import authorization_in
from pdmesh.rpc.status import Context, abort
from pdmesh.telemetry import tracing
from pdmesh.v1 import inference_pb2 as pb
from pdmesh.v1 import inference_pb2_grpc

from .. import pipeline
from ..admission import Admission
from ..auth import GatewayAuth
from ..served_model import ServedModel
from ..telemetry.metrics import Metrics
from .requests import read_prompts, read_request

log = logging.getLogger(__name__)


class InferenceService(inference_pb2_grpc.InferenceServicer):
    def __init__(
        self,
        model: ServedModel,
        auth: GatewayAuth,
        generate: pipeline.Generate,
        admission: Admission,
        metrics: Metrics,
        client_timeout_s: float,
    ) -> None:
        self._model = model
        self._auth = auth
        self._generate = generate
        self._admission = admission
        self._metrics = metrics
        self._client_timeout_s = client_timeout_s

    @asynccontextmanager
    async def _typed_errors(self, context: Context) -> AsyncIterator[None]:
        """Ends a failed call with a typed error. gRPC would send an exception's own text."""
        try:
            yield
        except RequestError as error:
            self._metrics.count_error(error)
            await abort(context, error)
        except Exception:
            if not context.done():
                log.exception("a call failed")
            reason = "the gateway failed; its log has the cause"
            await abort(context, RequestError(Code.INTERNAL, reason))

    async def Generate(self, message: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        metadata = context.invocation_metadata()
        async with self._typed_errors(context):
            tenant = self._auth.check_client(authorization_in(metadata))
            self._admission.check()
            with tracing.rpc_server_span("pdmesh.v1.Inference/Generate", metadata) as span:
                request = read_request(message, tenant)
                is_first = True
                async with aclosing(self._generate(request, span, None)) as outputs:
                    async for output in outputs:
                        if is_first:
                            is_first = False
                            output.request_id = request.id
                            output.trace_id = tracing.trace_id(span)
                        await self._write(context, output)

    async def _write(self, context: Context, output: pb.GenerateResponse) -> None:
        try:
            async with asyncio.timeout(self._client_timeout_s):
                await context.write(output)
        except TimeoutError:
            reason = "the client stopped reading (client_timeout_s)"
            raise RequestError(Code.ABORTED, reason) from None

    async def ListModels(
        self, request: pb.ListModelsRequest, context: Context
    ) -> pb.ListModelsResponse:
        model = pb.Model(id=self._model.name, context_length=self._model.context_length())
        return pb.ListModelsResponse(models=[model])

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with self._typed_errors(context):
            with self._admission.admitted():
                self._model.check_name(request.model)
                (prompt,), field = read_prompts(request)
                add_special_tokens = not request.no_special_tokens
                token_ids = await self._model.tokenize(prompt, field, add_special_tokens)
        return pb.TokenizeResponse(token_ids=token_ids)

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Context
    ) -> pb.DetokenizeResponse:
        async with self._typed_errors(context):
            with self._admission.admitted():
                self._model.check_name(request.model)
                text = await self._model.detokenize(list(request.token_ids), "token_ids")
        return pb.DetokenizeResponse(text=text)
