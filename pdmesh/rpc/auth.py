"""API keys, and the interceptors that refuse a call without one before its request is read."""

import hmac
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import grpc

# Health probes and grpcurl need these services, which reveal nothing that proto/ doesn't.
OPEN_SERVICES = ("/grpc.health.v1.", "/grpc.reflection.")


@dataclass(frozen=True)
class ApiKeys:
    """The bearer tokens that a server accepts. With no keys, it accepts every call."""

    keys: tuple[str, ...] = field(default=(), repr=False)
    refusal: str = ""
    """The message for a caller that is refused."""
    self_checking_services: tuple[str, ...] = ()
    """The interceptors let these services' calls through, since each checks the key itself."""

    def tenant(self, authorization: str | bytes | None) -> str | None:
        """Names the caller's key by its position among the sorted keys. None refuses the caller."""
        if not self.keys:
            return ""
        header = authorization.encode() if isinstance(authorization, str) else authorization
        scheme, _, token = (header or b"").partition(b" ")
        # Every key is compared, so that the time taken says nothing of which one matched.
        matches = [hmac.compare_digest(token.strip(), key.encode()) for key in sorted(self.keys)]
        return str(matches.index(True)) if scheme.lower() == b"bearer" and any(matches) else None

    def accepts(self, authorization: str | bytes | None) -> bool:
        return self.tenant(authorization) is not None

    def admits(self, call: grpc.HandlerCallDetails) -> bool:
        authorization = authorization_in(call.invocation_metadata)
        is_exempt = call.method.startswith(OPEN_SERVICES + self.self_checking_services)
        return is_exempt or self.accepts(authorization)


def authorization_in(metadata: Iterable[tuple[str, str | bytes]] | None) -> str | bytes | None:
    return next((value for key, value in metadata or () if key == "authorization"), None)


class AuthInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, api_keys: ApiKeys) -> None:
        self._api_keys = api_keys

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        if self._api_keys.admits(handler_call_details):
            return await continuation(handler_call_details)

        async def refuse(_: object, context: Any) -> None:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, self._api_keys.refusal)

        return grpc.stream_unary_rpc_method_handler(refuse)


class ThreadedAuthInterceptor(grpc.ServerInterceptor):
    """Does the same for a gRPC server that runs on threads, and not on asyncio."""

    def __init__(self, api_keys: ApiKeys) -> None:
        self._api_keys = api_keys

    def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Any],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        if self._api_keys.admits(handler_call_details):
            return continuation(handler_call_details)

        def refuse(_: object, context: Any) -> None:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, self._api_keys.refusal)

        return grpc.stream_unary_rpc_method_handler(refuse)
