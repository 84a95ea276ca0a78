"""Lets the web pages of the origins in `cors_origins` call the client APIs."""

from collections.abc import Callable, Collection

from pydantic_core import Url
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from pdmesh.errors import StartupError

ANY_ORIGIN = "*"
EXPOSED_HEADERS = ("x-request-id", "request-id", "x-trace-id", "retry-after", "www-authenticate")


def parse_origins(setting: str | None) -> list[str]:
    """Returns the origins as browsers write them, since they are compared as text."""
    if setting is None:
        return []
    entries = [entry.strip() for entry in setting.split(",") if entry.strip()]
    return [entry if entry == ANY_ORIGIN else _origin(entry) for entry in entries or [setting]]


def _origin(entry: str) -> str:
    refusal = StartupError(
        f"--cors-origins: {entry!r} is not an origin; expected *, or SCHEME://HOST[:PORT] with no "
        "path or wildcard, such as http://localhost:3000"
    )
    try:
        url = Url(entry.lower())
    except ValueError:
        raise refusal from None
    origin = str(url).removesuffix("/")
    bare = f"{url.scheme}://{url.host}"
    if not url.host or ANY_ORIGIN in url.host or origin not in (bare, f"{bare}:{url.port}"):
        raise refusal
    return origin


def with_cors(app: ASGIApp, origins: Collection[str], covers: Callable[[Scope], bool]) -> ASGIApp:
    """It wraps the whole app, so that the replies to unhandled errors have the headers too."""
    if not origins:
        return app
    # Each SDK adds headers of its own, and they change, so a page may send any.
    middleware = CORSMiddleware(
        app, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=EXPOSED_HEADERS
    )

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        await (middleware if covers(scope) else app)(scope, receive, send)

    return dispatch
