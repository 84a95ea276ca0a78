"""The channel over which one of the mesh's processes calls another."""

from collections.abc import Callable, Sequence
from typing import Any, Self

StartCall = Callable[..., object]


class ClusterChannel:
    """Wraps a blocking or an asyncio channel, so that its calls carry the cluster token.

    gRPC's call credentials need TLS, and its interceptors add a cost to every message. The wrapper
    also makes it safe to create a stub after the channel has been closed.
    """

    def __init__(self, channel: Any, token: str) -> None:
        self._channel = channel
        self._token = token
        self.close = channel.close

    def unary_unary(self, method: str, **options: object) -> StartCall:
        return self._bind(self._channel.unary_unary, method, options)

    def unary_stream(self, method: str, **options: object) -> StartCall:
        return self._bind(self._channel.unary_stream, method, options)

    def stream_stream(self, method: str, **options: object) -> StartCall:
        return self._bind(self._channel.stream_stream, method, options)

    def _bind(
        self, bind_method: Callable[..., StartCall], method: str, options: dict[str, object]
    ) -> StartCall:
        # A generated stub asks gRPC to register its methods with the channel. grpcio 1.86 does so
        # even if the channel is closed, and then writes to freed memory. A peer can leave at any
        # moment, so no method is registered.
        start_call = bind_method(method, **options | {"_registered_method": False})
        if not self._token:
            return start_call
        header = "authorization", f"Bearer {self._token}"

        def call(*request: object, metadata: Sequence[object] = (), **others: object) -> object:
            return start_call(*request, metadata=(*metadata, header), **others)

        return call

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
