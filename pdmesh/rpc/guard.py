"""Turns away calls that lack a key, before anything of them is read."""

import hmac
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import grpc

# Probes and grpcurl need these, and they say nothing that proto/ doesn't.
OPEN_SERVICES = ("/grpc.health.v1.", "/grpc.reflection.")


@dataclass(frozen=True)
class Lock:
    """Opens to any of its keys. With none, it is open."""

    keys: tuple[str, ...] = field(default=(), repr=False)
    refusal: str = ""

    def opens_to(self, authorization: str | bytes | None) -> bool:
        header = authorization.encode() if isinstance(authorization, str) else authorization
        scheme, _, shown = (header or b"").partition(b" ")
        matches = [hmac.compare_digest(shown.strip(), key.encode()) for key in self.keys]
        return not self.keys or (scheme.lower() == b"bearer" and any(matches))

    def admits(self, call: grpc.HandlerCallDetails) -> bool:
        metadata: Iterable[tuple[str, str | bytes]] = call.invocation_metadata or ()
        shown = next((value for key, value in metadata if key == "authorization"), None)
        return call.method.startswith(OPEN_SERVICES) or self.opens_to(shown)


class Guard(grpc.aio.ServerInterceptor):
    def __init__(self, lock: Lock) -> None:
        self._lock = lock

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        if self._lock.admits(handler_call_details):
            return await continuation(handler_call_details)

        async def refuse(_: object, context: Any) -> None:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, self._lock.refusal)

        return grpc.stream_unary_rpc_method_handler(refuse)


class ThreadedGuard(grpc.ServerInterceptor):
    def __init__(self, lock: Lock) -> None:
        self._lock = lock

    def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Any],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        if self._lock.admits(handler_call_details):
            return continuation(handler_call_details)
        return grpc.stream_unary_rpc_method_handler(
            lambda _, context: context.abort(grpc.StatusCode.UNAUTHENTICATED, self._lock.refusal)
        )
