"""The gRPC Inference service."""

import asyncio
import uuid
from collections.abc import Sequence
from contextlib import aclosing

from opentelemetry.trace import SpanKind

from pdmesh.engine.sequence import Sampling
from pdmesh.errors import Code, RequestError, invalid
from pdmesh.rpc.status import Context, abort
from pdmesh.telemetry import tracing
from pdmesh.v1 import inference_pb2 as pb
from pdmesh.v1 import inference_pb2_grpc

from .generation import Chat, Generator, Request, seed_or_random


class Inference(inference_pb2_grpc.InferenceServicer):
    def __init__(self, generator: Generator) -> None:
        self._generator = generator

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        parent = tracing.from_metadata(context.invocation_metadata())
        try:
            with tracing.span("pdmesh.v1.Inference/Generate", parent, kind=SpanKind.SERVER) as span:
                async with aclosing(self._generator.generate(_read(request), span)) as pieces:
                    async for piece in pieces:
                        async with asyncio.timeout(self._generator.settings.client_timeout_s):
                            await context.write(piece)
        except TimeoutError:
            stalled = "the client stopped reading (client_timeout_s)"
            await abort(context, RequestError(Code.ABORTED, stalled))
        except RequestError as error:
            await abort(context, error)

    async def ListModels(
        self, request: pb.ListModelsRequest, context: Context
    ) -> pb.ListModelsResponse:
        generator = self._generator
        model = pb.Model(id=generator.model_name, context_length=generator.router.context_length())
        return pb.ListModelsResponse(models=[model])


def _read(message: pb.GenerateRequest) -> Request:
    prompts: dict[str, str | Sequence[int] | Chat] = {
        "prompt": message.prompt,
        "token_ids": list(message.token_ids),
        "messages": Chat([{"role": m.role, "content": m.content} for m in message.messages]),
    }
    given = [name for name in prompts if getattr(message, name)]
    if len(given) != 1:
        raise invalid("prompt", "set exactly one of prompt, token_ids and messages")
    return Request(
        id=f"gen-{uuid.uuid4().hex}",
        model=message.model,
        prompt=prompts[given[0]],
        prompt_field=given[0],
        sampling=Sampling(
            temperature=message.temperature if message.HasField("temperature") else 1.0,
            top_k=message.top_k,
            top_p=message.top_p if message.HasField("top_p") else 1.0,
            seed=seed_or_random(message.seed if message.HasField("seed") else None),
            logprobs=message.logprobs if message.HasField("logprobs") else None,
        ),
        max_tokens=message.max_tokens if message.HasField("max_tokens") else None,
        stop=list(message.stop),
        stop_token_ids=list(message.stop_token_ids),
        ignore_eos=message.ignore_eos,
        cache_salt=message.cache_salt,
    )
