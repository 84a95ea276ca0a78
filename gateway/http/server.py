"""Runs uvicorn, with limits on what one connection can hold up."""

import asyncio
import contextlib
from collections.abc import Generator
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from pdmesh.config.settings import GatewaySettings

from ..limits import MAX_HEADER_BYTES

KEEP_ALIVE_S = 75
"""This is longer than clients keep idle connections, so that the client is the one to close."""
FLUSH_TIMEOUT_S = 1
"""At shutdown, the last replies have this long to leave."""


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


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, settings: GatewaySettings) -> None:
        # uvicorn takes a protocol's class, so the timeout has to be a part of one.
        class ConfiguredProtocol(_TimeLimitedProtocol):
            client_timeout_s = settings.client_timeout_s

        tls: dict[str, Any] = {"ssl_certfile": settings.tls_cert, "ssl_keyfile": settings.tls_key}
        config = uvicorn.Config(
            app,
            http=ConfiguredProtocol,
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

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        yield  # The process handles signals, so uvicorn must leave them alone.
