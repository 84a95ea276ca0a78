"""A gateway's address and credentials, which the blocking and the asyncio client both use."""

import os
from pathlib import Path
from typing import Any

import grpc
from opentelemetry import propagate

from pdmesh.config.values import split_address
from pdmesh.rpc.options import DEFAULT_HEARTBEAT, MAX_MESSAGE_BYTES

OPTIONS = [("grpc.max_receive_message_length", MAX_MESSAGE_BYTES), *DEFAULT_HEARTBEAT.options]


class Endpoint:
    def __init__(
        self, address: str, api_key: str | None, tls: bool | str | Path, timeout_s: float | None
    ) -> None:
        try:
            split_address(address)
        except ValueError:
            message = f"expected the gateway's gRPC address as HOST:PORT, and got {address!r}"
            raise ValueError(message) from None
        self._address = address
        self._key = api_key or os.environ.get("PDMESH_API_KEY", "").partition(",")[0]
        self._tls = tls
        self._timeout_s = timeout_s

    def open_channel(self, api: Any) -> Any:
        """`api` is the module grpc or grpc.aio."""
        if not self._tls:
            return api.insecure_channel(self._address, OPTIONS)
        authority = None if self._tls is True else Path(self._tls).read_bytes()
        return api.secure_channel(self._address, grpc.ssl_channel_credentials(authority), OPTIONS)

    def call_options(self, timeout_s: float | None = None) -> dict[str, Any]:
        """A call made within an OpenTelemetry span joins that trace."""
        headers = {"authorization": f"Bearer {self._key}"} if self._key else {}
        propagate.inject(headers)
        timeout_s = self._timeout_s if timeout_s is None else timeout_s
        return {"metadata": tuple(headers.items()), "timeout": timeout_s}
