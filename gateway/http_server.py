"""uvicorn, with limits on what one connection can hold up."""

import asyncio
import contextlib
from collections.abc import Generator
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from pdmesh.config.settings import GatewaySettings

from .limits import MAX_HEAD_BYTES

# Longer than clients keep idle connections, so that it is they who close them.
KEEP_ALIVE_S = 75
FLUSH_TIMEOUT_S = 1


class _Connection(HttpToolsProtocol):
    """Cuts off a client that is slow to send its request, or has stopped reading."""

    client_timeout_s: float
    _sending: asyncio.TimerHandle | None = None
    _reading: asyncio.TimerHandle | None = None
    _head_bytes: int | None = 0
    """None while a body is arriving."""

    def _timer(self) -> asyncio.TimerHandle:
        return self.loop.call_later(self.client_timeout_s, self.transport.abort)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._sending = self._timer()

    def data_received(self, data: bytes) -> None:
        self._sending = self._sending or self._timer()
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if (self._head_bytes or 0) > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over {MAX_HEAD_BYTES >> 10} KiB.")

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        _cancel(self._sending)
        self._sending, self._head_bytes = None, 0

    def pause_writing(self) -> None:
        super().pause_writing()
        self._reading = self._timer()

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._reading)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        _cancel(self._sending)
        _cancel(self._reading)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, settings: GatewaySettings) -> None:
        class Connection(_Connection):
            client_timeout_s = settings.client_timeout_s

        tls: dict[str, Any] = {"ssl_certfile": settings.tls_cert, "ssl_keyfile": settings.tls_key}
        config = uvicorn.Config(
            app,
            http=Connection,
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
        yield  # The process handles them.
