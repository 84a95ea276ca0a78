"""A request's way through the gateway, whichever API it came by."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from opentelemetry.trace import Span

from pdmesh.config.settings import GatewaySettings
from pdmesh.engine.sequence import Sampling
from pdmesh.errors import Code, RequestError, invalid
from pdmesh.v1.decode_pb2 import DecodeGenerateRequest
from pdmesh.v1.inference_pb2 import GenerateResponse, Usage
from pdmesh.v1.sampling_pb2 import FINISH_REASON_STOP

from .admission import Admission
from .limits import MAX_SALT_CHARACTERS, MAX_STOP_CHARACTERS, MAX_STOP_STRINGS, MAX_STOP_TOKENS
from .relay import NoFitError, Relay
from .router import Router
from .text import TextStream
from .tokenizer import Tokenizer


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


def _num_characters(prompt: str | Chat) -> int:
    if isinstance(prompt, str):
        return len(prompt)
    return sum(len(message["content"]) for message in prompt.messages)


class Generator:
    def __init__(
        self, settings: GatewaySettings, vocab_size: int, tokenizer: Tokenizer, router: Router
    ) -> None:
        self.settings = settings
        self.model_name = settings.model_name
        self.admission = Admission(router, settings.max_queued_requests)
        self.tokenizer = tokenizer
        self.router = router
        self._vocab_size = vocab_size

    def check_model(self, name: str | None) -> None:
        if name and name != self.model_name:
            message = (
                f"model: {name[:100]!r} is not served here; this gateway serves {self.model_name!r}"
            )
            raise RequestError(Code.NOT_FOUND, message, "model")

    async def generate(self, request: Request, span: Span) -> AsyncGenerator[GenerateResponse]:
        """A message for each token. Closing the generator cancels the request everywhere."""
        span.set_attributes(
            {"pdmesh.request_id": request.id, "gen_ai.request.model": self.model_name}
        )
        self._check(request)
        with self.admission.admitted(1):
            prompt = await self._tokenize(request)
            span.set_attribute("gen_ai.usage.input_tokens", len(prompt))
            message = self._to_decode(request, prompt)
            relay = Relay(self.router, self.settings, message, self._vocab_size, span)
            text, count = TextStream(self.tokenizer.decode, prompt, request.stop), 0
            try:
                with self.admission.holding(relay):
                    async with aclosing(relay.tokens()) as replies:
                        async for reply in replies:
                            count += 1
                            reason = reply.finish_reason
                            shown = None if reason == FINISH_REASON_STOP else reply.token.id
                            piece = GenerateResponse(
                                text=text.push(shown, bool(reason)), token=reply.token
                            )
                            piece.fake = reply.fake
                            piece.finish_reason = FINISH_REASON_STOP if text.stopped else reason
                            if piece.finish_reason:
                                break
                            yield piece
            except NoFitError:
                if count:
                    raise
                raise self._too_long(request, len(prompt)) from None
            finally:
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
        if len(request.stop_token_ids) > MAX_STOP_TOKENS:
            raise invalid("stop_token_ids", f"at most {MAX_STOP_TOKENS} are allowed")
        self._check_ids("stop_token_ids", request.stop_token_ids)

    def _check_ids(self, field: str, ids: Sequence[int]) -> None:
        for id_ in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= id_ < self._vocab_size:
                raise invalid(field, f"token {id_} is outside the vocabulary of {self._vocab_size}")

    async def _tokenize(self, request: Request) -> Sequence[int]:
        prompt, context = request.prompt, self.router.context_length()
        if not isinstance(prompt, str | Chat):
            if 0 < context <= len(prompt):
                raise self._too_long(request, len(prompt))
        elif 0 < context * self.tokenizer.longest_token < (size := _num_characters(prompt)):
            reason = f"its {size} characters can't fit in the context of {context} tokens"
            raise invalid(request.prompt_field, reason)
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

    def _to_decode(self, request: Request, prompt: Sequence[int]) -> DecodeGenerateRequest:
        eos_ids = set() if request.ignore_eos else self.tokenizer.eos_ids
        return DecodeGenerateRequest(
            request_id=request.id,
            token_ids=prompt,
            sampling=request.sampling.to_proto(),
            max_tokens=min(request.max_tokens or 0, 2**32 - 1),
            stop_token_ids=eos_ids.union(request.stop_token_ids),
            cache_salt=request.cache_salt,
        )
