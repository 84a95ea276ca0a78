"""The asyncio client. Its methods take the same arguments as the blocking client's."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self, Unpack

import grpc

from pdmesh.client import messages, requests
from pdmesh.client.endpoint import Endpoint
from pdmesh.client.errors import CallCancelledError, translate_errors
from pdmesh.client.messages import Answer, ChatOptions, Conversation, Options, Piece, Prompt
from pdmesh.v1.inference_pb2 import DetokenizeRequest, ListModelsRequest, Model
from pdmesh.v1.inference_pb2_grpc import InferenceStub


class AsyncStream:
    """The pieces of a call's answers.

    Leaving the `async with` block cancels the call, and so does cancelling the task that reads it.
    """

    def __init__(self, call: Any) -> None:
        self._call = call

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Piece:
        try:
            with translate_errors():
                piece = await self._call.read()
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise CallCancelledError("the call was cancelled") from None
        if not isinstance(piece, Piece):
            raise StopAsyncIteration
        return piece

    def cancel(self) -> None:
        self._call.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()


class AsyncClient:
    """Create the client within the event loop that will use it."""

    def __init__(
        self,
        address: str,
        *,
        api_key: str | None = None,
        tls: bool | str | Path = False,
        timeout_s: float | None = None,
    ) -> None:
        self._endpoint = Endpoint(address, api_key, tls, timeout_s)
        self._channel: grpc.aio.Channel = self._endpoint.open_channel(grpc.aio)
        self._stub = InferenceStub(self._channel)

    async def generate(
        self, prompt: Prompt, *, timeout_s: float | None = None, **options: Unpack[Options]
    ) -> Answer:
        return (await self.generate_all([prompt], timeout_s=timeout_s, **options))[0]

    async def generate_all(
        self,
        prompts: Sequence[Prompt],
        *,
        n: int = 1,
        timeout_s: float | None = None,
        **options: Unpack[Options],
    ) -> list[Answer]:
        async with self._start(prompts, n, timeout_s, options) as stream:
            return messages.collect([piece async for piece in stream])

    def stream(
        self,
        prompt: Prompt,
        *,
        n: int = 1,
        timeout_s: float | None = None,
        **options: Unpack[Options],
    ) -> AsyncStream:
        return self._start([prompt], n, timeout_s, options)

    def _start(
        self, prompts: Sequence[Prompt], n: int, timeout_s: float | None, options: Options
    ) -> AsyncStream:
        request = requests.generate_request(prompts, n, options)
        return AsyncStream(self._stub.Generate(request, **self._endpoint.call_options(timeout_s)))

    async def tokenize(
        self, prompt: str | Conversation, **options: Unpack[ChatOptions]
    ) -> list[int]:
        with translate_errors():
            request = requests.tokenize_request(prompt, options)
            reply = await self._stub.Tokenize(request, **self._endpoint.call_options())
        return list(reply.token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, model: str = "") -> str:
        with translate_errors():
            request = DetokenizeRequest(model=model, token_ids=token_ids)
            reply = await self._stub.Detokenize(request, **self._endpoint.call_options())
        return str(reply.text)

    async def models(self) -> list[Model]:
        with translate_errors():
            call = self._stub.ListModels(ListModelsRequest(), **self._endpoint.call_options())
            return list((await call).models)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
