"""A small HTTP client for a gateway, or for any server with OpenAI's API."""

import hashlib
import logging
import ssl
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import aiohttp
import orjson

from pdmesh.errors import ExitError, StartupError

log = logging.getLogger(__name__)

DEFAULT_URL = "http://127.0.0.1:8000"
CONNECT_TIMEOUT_S = 10
READ_TIMEOUT_S = 1200
STATUS_TIMEOUT_S = 5
"""A gateway that takes longer than this to say how it is doing counts as hung."""
EVENT_PREFIX = b"data:"
Json = dict[str, Any]


class GatewayError(ExitError):
    """The server couldn't be reached, or answered with an error."""


@dataclass(frozen=True)
class ModelCard:
    name: str
    context_length: int | None
    """Not every server states one."""


class GatewayClient:
    def __init__(
        self,
        url: str,
        key: str | None = None,
        certificate: str | None = None,
        read_timeout_s: float = READ_TIMEOUT_S,
    ) -> None:
        """`certificate` is the server's own PEM file. If it is given, no other is trusted."""
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._certificate = certificate
        self._read_timeout_s = read_timeout_s
        url = url if "://" in url else f"http://{url}"
        self.url = url.rstrip("/").removesuffix("/v1")

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            # Some servers drop a connection after a stream without saying that they will.
            connector=aiohttp.TCPConnector(
                limit=0, force_close=True, ssl=_trust(self._certificate)
            ),
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(
                sock_connect=CONNECT_TIMEOUT_S, sock_read=self._read_timeout_s
            ),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except aiohttp.ClientSSLError as error:
            remedy = "SSL_CERT_FILE names the authority to trust"
            raise GatewayError(f"TLS with {self.url} failed: {error}; {remedy}") from None
        except aiohttp.ClientConnectorError:
            raise GatewayError(f"nothing answers at {self.url}; is `pdmesh up` running?") from None
        except aiohttp.SocketTimeoutError:
            silence = f"has sent nothing for {self._read_timeout_s:g} s"
            raise GatewayError(f"{self.url} took the request, but {silence}") from None
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            reason = f"{type(error).__name__} {error}"  # The error's repr would show the key.
            raise GatewayError(f"the request to {self.url} failed: {reason}") from None

    async def get(self, path: str) -> Json:
        with self._translate_errors():
            async with self._session.get(self.url + path) as response:
                await _raise_for_status(response)
                return dict(orjson.loads(await response.read()))

    async def post(self, path: str, body: Json) -> Json:
        with self._translate_errors():
            async with self._session.post(self.url + path, json=body) as response:
                await _raise_for_status(response)
                return dict(orjson.loads(await response.read()))

    async def why_not_ready(self) -> str | None:
        try:
            await self.get("/ready")
        except GatewayError as error:
            return str(error)
        return None

    async def find_model(self, name: str | None = None) -> ModelCard:
        """Returns the served model of that name. Without a name it is the first."""
        cards = {str(card["id"]): card for card in (await self.get("/v1/models"))["data"]}
        if not cards:
            raise GatewayError(f"{self.url} lists no model")
        served = ", ".join(cards)
        if name and name not in cards:
            raise StartupError(f"{self.url} serves {served}, and not {name}; see --model")
        chosen = name or next(iter(cards))
        if not name and len(cards) > 1:
            log.warning("no model was named, so this uses the first of %s", served)
        return ModelCard(chosen, cards[chosen].get("max_model_len"))

    async def stream(self, path: str, body: Json) -> AsyncIterator[Json]:
        """Yields the reply's events, as they arrive."""
        with self._translate_errors():
            async with self._session.post(
                self.url + path, json=body | {"stream": True}
            ) as response:
                await _raise_for_status(response)
                async for line in response.content:
                    if not line.startswith(EVENT_PREFIX):
                        continue
                    data = line[len(EVENT_PREFIX) :]
                    if data.strip() == b"[DONE]":
                        return
                    event = orjson.loads(data)
                    if "error" in event:
                        raise GatewayError(_error_message(event))
                    yield event
        raise GatewayError("the stream ended early")

    async def chat(
        self, messages: Sequence[Mapping[str, str]], **options: Any
    ) -> AsyncIterator[str]:
        async for event in self.stream("/v1/chat/completions", {"messages": messages, **options}):
            for choice in event["choices"]:
                yield choice["delta"].get("content") or ""


def _trust(certificate: str | None) -> aiohttp.Fingerprint | bool:
    if certificate is None:
        return True
    chain = Path(certificate).read_text()
    first = chain[chain.index(ssl.PEM_HEADER) : chain.index(ssl.PEM_FOOTER)] + ssl.PEM_FOOTER
    return aiohttp.Fingerprint(hashlib.sha256(ssl.PEM_cert_to_DER_cert(first)).digest())


async def _raise_for_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        try:
            message = _error_message(orjson.loads(await response.read()))
        except (ValueError, KeyError, TypeError, AttributeError):
            message = f"{response.url} answered {response.status} {response.reason}"
        raise GatewayError(message)


def _error_message(body: Json) -> str:
    return str(body.get("reason") or body["error"]["message"])
