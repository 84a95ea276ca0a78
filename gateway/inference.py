"""The gRPC Inference service."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from pdmesh.errors import Code, RequestError
from pdmesh.rpc.status import Context, abort
from pdmesh.telemetry import tracing
from pdmesh.v1 import inference_pb2 as pb
from pdmesh.v1 import inference_pb2_grpc

from .generation import Generator
from .inference_requests import read_prompts, read_request

log = logging.getLogger(__name__)


class Inference(inference_pb2_grpc.InferenceServicer):
    def __init__(self, generator: Generator) -> None:
        self._generator = generator

    @asynccontextmanager
    async def _typed_errors(self, context: Context) -> AsyncIterator[None]:
        """gRPC would send the client the text of any other exception."""
        try:
            yield
        except RequestError as error:
            self._generator.metrics.errors.labels(error.code.name.lower()).inc()
            await abort(context, error)
        except Exception:
            if not context.done():
                log.exception("a call failed")
            reason = "the gateway failed; its log has the cause"
            await abort(context, RequestError(Code.INTERNAL, reason))

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        generator, metadata = self._generator, context.invocation_metadata()
        async with self._typed_errors(context):
            generator.admission.check()
            with tracing.rpc_server_span("pdmesh.v1.Inference/Generate", metadata) as span:
                wanted = read_request(request)
                names = {"request_id": wanted.id, "trace_id": tracing.trace_id(span)}
                async with aclosing(generator.generate(wanted, span)) as pieces:
                    async for piece in pieces:
                        if names:
                            piece.MergeFrom(pb.GenerateResponse(**names))  # type: ignore[arg-type]
                            names = {}
                        await self._write(context, piece)

    async def _write(self, context: Context, piece: pb.GenerateResponse) -> None:
        try:
            async with asyncio.timeout(self._generator.settings.client_timeout_s):
                await context.write(piece)
        except TimeoutError:
            reason = "the client stopped reading (client_timeout_s)"
            raise RequestError(Code.ABORTED, reason) from None

    async def ListModels(
        self, request: pb.ListModelsRequest, context: Context
    ) -> pb.ListModelsResponse:
        generator = self._generator
        model = pb.Model(id=generator.model_name, context_length=generator.router.context_length())
        return pb.ListModelsResponse(models=[model])

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        generator = self._generator
        async with self._typed_errors(context):
            with generator.admission.admitted(1):
                generator.check_model(request.model)
                (prompt,), field = read_prompts(request)
                ids = await generator.prompts.tokenize(prompt, field, not request.no_special_tokens)
        return pb.TokenizeResponse(token_ids=ids)

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Context
    ) -> pb.DetokenizeResponse:
        generator = self._generator
        async with self._typed_errors(context):
            with generator.admission.admitted(1):
                generator.check_model(request.model)
                text = await generator.prompts.detokenize(list(request.token_ids), "token_ids")
        return pb.DetokenizeResponse(text=text)
