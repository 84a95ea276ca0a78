"""Runs uvicorn, with limits on what one connection can hold up."""

import asyncio
import contextlib
import json
import socket
from collections.abc import Generator
from typing import Any, TypeVar

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from pdmesh.config.settings import GatewaySettings
from pdmesh.errors import Code, RequestError
from pdmesh.rpc.status import RETRY_AFTER_S
from pdmesh.tasks import until

from ..limits import MAX_HEADER_BYTES
from .listener import accept_connections

KEEP_ALIVE_S = 75
"""This is longer than clients keep idle connections, so that the client is the one to close."""
FLUSH_TIMEOUT_S = 1
"""At shutdown, the last replies have this long to leave."""
EXCESS_TIMEOUT_S = 1.0
"""A connection that there is no room for has this long to send its request, and again to close."""
NO_ROOM = "the gateway has too many open connections"


class _TimeLimitedProtocol(HttpToolsProtocol):
    """Cuts off a client that is slow to send its request, or has stopped reading."""

    client_timeout_s: float
    _request_timer: asyncio.TimerHandle | None = None
    _blocked_write_timer: asyncio.TimerHandle | None = None
    _is_in_headers = True
    _header_bytes = 0

    def _start_timer(self) -> asyncio.TimerHandle:
        return self.loop.call_later(self.client_timeout_s, self.transport.abort)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._request_timer = self._start_timer()

    def data_received(self, data: bytes) -> None:
        if self._request_timer is None:
            self._request_timer = self._start_timer()
        if self._is_in_headers:
            self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over {MAX_HEADER_BYTES >> 10} KiB.")

    def on_headers_complete(self) -> None:
        self._is_in_headers = False
        self._header_bytes = 0
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        _cancel(self._request_timer)
        self._request_timer = None
        self._is_in_headers = True

    def pause_writing(self) -> None:
        super().pause_writing()
        self._blocked_write_timer = self._start_timer()

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._blocked_write_timer)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        _cancel(self._request_timer)
        _cancel(self._blocked_write_timer)


Protocol = TypeVar("Protocol", bound=_TimeLimitedProtocol)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()


class _ExcessProtocol(_TimeLimitedProtocol):
    """Answers one request on a connection that there is no room for.

    A route that reads a body fails with a 429. The others answer, so probes and metrics still work.
    """

    _has_refused_early = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.closed = asyncio.Event()
        self.app = self._answer

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.closed.set()

    def data_received(self, data: bytes) -> None:
        if not self._has_refused_early:
            super().data_received(data)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def refuse_body() -> Message:
            raise RequestError(Code.OVERLOADED, NO_ROOM)

        self.cycle.keep_alive = False
        while (await receive()).get("more_body"):
            pass  # To close a socket that has unread bytes would reset it, and lose the reply.
        if not self.cycle.disconnected:
            await self.config.loaded_app(scope, refuse_body, send)

    def refuse_early(self) -> None:
        """Tells a client that hasn't sent a whole request, and discards whatever it sends next."""
        if self.transport.is_closing() or (self.cycle and not self.cycle.more_body):
            return
        self._has_refused_early = True
        # The route is not known yet, so the body has what the clients of every API look for.
        error = {"type": "rate_limit_error", "message": NO_ROOM}
        body = json.dumps({"type": "error", "error": error})
        head = (
            "HTTP/1.1 429 Too Many Requests",
            "content-type: application/json",
            f"content-length: {len(body)}",
            f"retry-after: {RETRY_AFTER_S}",
            "connection: close",
        )
        self.transport.write("\r\n".join([*head, "", body]).encode())


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, settings: GatewaySettings) -> None:
        self._client_timeout_s = settings.client_timeout_s
        tls: dict[str, Any] = {"ssl_certfile": settings.tls_cert, "ssl_keyfile": settings.tls_key}
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=FLUSH_TIMEOUT_S,
            **tls,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        (self._listener,) = sockets
        await super().startup(sockets=[])

    async def main_loop(self) -> None:
        accepting = accept_connections(self._listener, self._serve_connection, self._refuse)
        await until(super().main_loop(), accepting)

    async def _serve_connection(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            await self._connect(connection, _TimeLimitedProtocol, self._client_timeout_s)

    async def _refuse(self, connection: socket.socket) -> None:
        try:
            protocol = await self._connect(connection, _ExcessProtocol, EXCESS_TIMEOUT_S)
        except OSError:
            return
        for on_timeout in (protocol.refuse_early, protocol.transport.abort):
            try:
                await asyncio.wait_for(protocol.closed.wait(), EXCESS_TIMEOUT_S)
            except TimeoutError:
                on_timeout()

    async def _connect(
        self, connection: socket.socket, kind: type[Protocol], handshake_timeout_s: float
    ) -> Protocol:
        """Raises OSError if the TLS handshake fails, and has then closed the connection."""
        protocol = kind(self.config, self.server_state, self.lifespan.state)
        protocol.client_timeout_s = self._client_timeout_s
        await asyncio.get_running_loop().connect_accepted_socket(
            lambda: protocol,
            connection,
            ssl=self.config.ssl,
            ssl_handshake_timeout=handshake_timeout_s if self.config.ssl else None,
        )
        return protocol

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        yield  # The process handles signals, so uvicorn must leave them alone.
