"""The blocking client."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self, Unpack

import grpc

from pdmesh.client import messages, requests
from pdmesh.client.endpoint import Endpoint
from pdmesh.client.errors import translate_errors
from pdmesh.client.messages import Answer, ChatOptions, Conversation, Options, Piece, Prompt
from pdmesh.v1.inference_pb2 import DetokenizeRequest, ListModelsRequest, Model
from pdmesh.v1.inference_pb2_grpc import InferenceStub


class Stream:
    """The pieces of a call's answers. Leaving its `with` block cancels the call."""

    def __init__(self, call: Any) -> None:
        self._call = call

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        with translate_errors():
            piece: Piece = next(self._call)
        return piece

    def cancel(self) -> None:
        """Stops the work on every worker. Any thread may call this."""
        self._call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class Client:
    """Several threads may share one client."""

    def __init__(
        self,
        address: str,
        *,
        api_key: str | None = None,
        tls: bool | str | Path = False,
        timeout_s: float | None = None,
    ) -> None:
        """`address` is the gateway's gRPC HOST:PORT, and `api_key` defaults to PDMESH_API_KEY.

        `tls` is True to trust the usual authorities, or the PEM file of the one to trust.
        `timeout_s` is the deadline of each whole call that gives none of its own.
        """
        self._endpoint = Endpoint(address, api_key, tls, timeout_s)
        self._channel: grpc.Channel = self._endpoint.open_channel(grpc)
        self._stub = InferenceStub(self._channel)

    def generate(
        self, prompt: Prompt, *, timeout_s: float | None = None, **options: Unpack[Options]
    ) -> Answer:
        return self.generate_all([prompt], timeout_s=timeout_s, **options)[0]

    def generate_all(
        self,
        prompts: Sequence[Prompt],
        *,
        n: int = 1,
        timeout_s: float | None = None,
        **options: Unpack[Options],
    ) -> list[Answer]:
        """Returns `n` answers to the first prompt, then to the second, and so on."""
        with self._start(prompts, n, timeout_s, options) as stream:
            return messages.collect(stream)

    def stream(
        self,
        prompt: Prompt,
        *,
        n: int = 1,
        timeout_s: float | None = None,
        **options: Unpack[Options],
    ) -> Stream:
        return self._start([prompt], n, timeout_s, options)

    def _start(
        self, prompts: Sequence[Prompt], n: int, timeout_s: float | None, options: Options
    ) -> Stream:
        request = requests.generate_request(prompts, n, options)
        return Stream(self._stub.Generate(request, **self._endpoint.call_options(timeout_s)))

    def tokenize(self, prompt: str | Conversation, **options: Unpack[ChatOptions]) -> list[int]:
        with translate_errors():
            request = requests.tokenize_request(prompt, options)
            return list(self._stub.Tokenize(request, **self._endpoint.call_options()).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, model: str = "") -> str:
        with translate_errors():
            request = DetokenizeRequest(model=model, token_ids=token_ids)
            return str(self._stub.Detokenize(request, **self._endpoint.call_options()).text)

    def models(self) -> list[Model]:
        with translate_errors():
            reply = self._stub.ListModels(ListModelsRequest(), **self._endpoint.call_options())
        return list(reply.models)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
