"""A request's way through the gateway, whichever API it came by."""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass

import grpc
from opentelemetry.trace import Span

from pdmesh.engine.sequence import Sampling
from pdmesh.errors import Code, RequestError, invalid
from pdmesh.rpc.status import refusal
from pdmesh.telemetry import tracing
from pdmesh.v1.decode_pb2 import DecodeGenerateRequest
from pdmesh.v1.decode_pb2_grpc import DecodeStub
from pdmesh.v1.inference_pb2 import GenerateResponse, Usage
from pdmesh.v1.sampling_pb2 import FINISH_REASON_STOP

from .members import Prompt
from .router import Route, Router
from .text import TextStream
from .tokenizer import Tokenizer

log = logging.getLogger(__name__)

MAX_STOP_STRINGS = 16
MAX_STOP_CHARACTERS = 256
MAX_SALT_CHARACTERS = 256


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Mapping[str, str]]


@dataclass(frozen=True)
class Request:
    id: str
    model: str | None
    prompt: str | Sequence[int] | Chat
    sampling: Sampling
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    cache_salt: str = ""
    prompt_field: str = "prompt"
    max_tokens_field: str = "max_tokens"
    """These two are what the client's API calls them, for errors."""


def seed_or_random(seed: int | None) -> int:
    return secrets.randbits(64) if seed is None else seed % 2**64


class Generator:
    def __init__(
        self, model_name: str, vocab_size: int, tokenizer: Tokenizer, router: Router
    ) -> None:
        self.model_name = model_name
        self.tokenizer = tokenizer
        self.router = router
        self._vocab_size = vocab_size

    def check_model(self, name: str | None) -> None:
        if name and name != self.model_name:
            message = f"model: {name!r} is not served here; this gateway serves {self.model_name!r}"
            raise RequestError(Code.NOT_FOUND, message, "model")

    async def generate(self, request: Request, span: Span) -> AsyncGenerator[GenerateResponse]:
        """A message for each token. Closing the generator cancels the request everywhere."""
        span.set_attributes(
            {"pdmesh.request_id": request.id, "gen_ai.request.model": self.model_name}
        )
        self._check(request)
        prompt = await self._tokenize(request)
        span.set_attribute("gen_ai.usage.input_tokens", len(prompt))
        with self.router.route(
            Prompt(prompt, request.cache_salt), request.max_tokens or 1
        ) as route:
            if route is None:
                raise self._too_long(request, len(prompt))
            worker = route.decode.member.record.info.id
            span.set_attribute("pdmesh.decode_worker", worker)
            call = DecodeStub(route.decode.member.channel).Generate(
                self._to_decode(request, prompt, route), metadata=tracing.to_metadata(span)
            )
            text, count = TextStream(self.tokenizer.decode, prompt, request.stop), 0
            try:
                async for reply in call:
                    route.prompt_done()
                    count += 1
                    reason = reply.finish_reason
                    shown = None if reason == FINISH_REASON_STOP else reply.token.id
                    piece = GenerateResponse(text=text.push(shown, bool(reason)), token=reply.token)
                    piece.fake = reply.fake
                    piece.finish_reason = FINISH_REASON_STOP if text.stopped else reason
                    if piece.finish_reason:
                        break
                    yield piece
                else:
                    raise RequestError(Code.INTERNAL, "the decode worker ended the answer early")
            except grpc.aio.AioRpcError as error:
                if refused := refusal(error):
                    raise refused from None
                log.warning("%s failed on %s: %s", request.id, worker, error.details())
                raise RequestError(Code.UNAVAILABLE, "the decode worker was lost") from None
            finally:
                call.cancel()
                span.set_attribute("gen_ai.usage.output_tokens", count)
        piece.usage.CopyFrom(
            Usage(
                prompt_tokens=len(prompt),
                completion_tokens=count,
                cached_tokens=reply.cached_tokens,
            )
        )
        yield piece

    def _check(self, request: Request) -> None:
        self.check_model(request.model)
        if request.max_tokens is not None and request.max_tokens < 1:
            raise invalid(request.max_tokens_field, "must be at least 1")
        if len(request.stop) > MAX_STOP_STRINGS:
            raise invalid("stop", f"at most {MAX_STOP_STRINGS} strings are allowed")
        if not all(0 < len(stop) <= MAX_STOP_CHARACTERS for stop in request.stop):
            raise invalid("stop", f"each string must have 1 to {MAX_STOP_CHARACTERS} characters")
        if len(request.cache_salt) > MAX_SALT_CHARACTERS:
            raise invalid("cache_salt", f"may have at most {MAX_SALT_CHARACTERS} characters")
        self._check_ids("stop_token_ids", request.stop_token_ids)

    def _check_ids(self, field: str, ids: Sequence[int]) -> None:
        for id_ in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= id_ < self._vocab_size:
                raise invalid(field, f"token {id_} is outside the vocabulary of {self._vocab_size}")

    async def _tokenize(self, request: Request) -> Sequence[int]:
        prompt = request.prompt
        if isinstance(prompt, Chat):
            prompt = await asyncio.to_thread(self.tokenizer.encode_chat, prompt.messages)
        elif isinstance(prompt, str):
            prompt = await asyncio.to_thread(self.tokenizer.encode, prompt)
        if not prompt:
            raise invalid(request.prompt_field, "is empty")
        self._check_ids(request.prompt_field, prompt)
        return prompt

    def _too_long(self, request: Request, prompt_tokens: int) -> RequestError:
        context = self.router.context_length()
        if prompt_tokens >= context:
            reason = f"its {prompt_tokens} tokens leave no room in the context of {context}"
        elif prompt_tokens + (request.max_tokens or 1) > context:
            return invalid(
                request.max_tokens_field,
                f"{request.max_tokens} tokens after a prompt of {prompt_tokens} exceed the "
                f"context of {context}",
            )
        else:
            reason = f"its {prompt_tokens} tokens exceed the context of every prefill worker"
        return invalid(request.prompt_field, reason)

    def _to_decode(
        self, request: Request, prompt: Sequence[int], route: Route
    ) -> DecodeGenerateRequest:
        decode = route.decode.member.record.info
        eos_ids = set() if request.ignore_eos else self.tokenizer.eos_ids
        return DecodeGenerateRequest(
            request_id=request.id,
            decode_incarnation=decode.incarnation,
            token_ids=prompt,
            sampling=request.sampling.to_proto(),
            max_tokens=request.max_tokens or decode.context_length - len(prompt),
            stop_token_ids=eos_ids.union(request.stop_token_ids),
            prefills=route.choices,
            local_prefill=self.router.local_prefill,
            cache_salt=request.cache_salt,
            replica=route.decode.replica,
        )
