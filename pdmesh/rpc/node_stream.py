"""What both ends of the stream between two nodes of a worker have in common.

another node                          the first node
hello ──────────────────────────────▶ compares the release and the settings
runs them on its ranks ◀───────────── calls
results ────────────────────────────▶
exit ◀──────────────────────────────▶ exit, from whichever end stops first
"""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from pathlib import Path
from typing import Generic, TypeVar

from pdmesh.config.nodes import shared_settings
from pdmesh.config.settings import WorkerSettings
from pdmesh.errors import ExitError
from pdmesh.rpc.options import MAX_OPTION_VALUE, Heartbeat, Options
from pdmesh.v1.nodes_pb2 import JoinRequest, JoinResponse, NodeExit

HEARTBEAT = Heartbeat(interval_s=2.0, timeout_s=6.0)
"""A node gets longer than a stopped rank does, since a network can stall."""
OPTIONS: Options = [("grpc.max_receive_message_length", MAX_OPTION_VALUE), *HEARTBEAT.options]
"""Only the batch's size bounds a step's grammar masks, so a message may be of any size."""
LAST_MESSAGE_S = 1.0
"""A node that exits waits this long for its reason to reach the other end."""
RANK_PACKAGES = ("engine", "kernels", "kv", "kv_transfer", "layers", "models", "rpc", "sampling")

Sent = TypeVar("Sent", JoinRequest, JoinResponse)


class Outbox(Generic[Sent]):
    """Collects what is to be sent, so that one message carries a step for all of a node's ranks."""

    def __init__(self, first_message: Sent) -> None:
        self._message: Sent = first_message
        self._has_news = asyncio.Event()
        self._has_news.set()

    def next_message(self) -> Sent:
        """Returns the message to add to. It is sent once the caller yields to the event loop."""
        self._has_news.set()
        return self._message

    async def send_until_exit(self, write: Callable[[Sent], Awaitable[None]]) -> None:
        while True:
            await self._has_news.wait()
            self._has_news.clear()
            message = self._message
            self._message = type(message)()
            await write(message)
            if message.HasField("exit"):
                return


def shared_facts(settings: WorkerSettings) -> dict[str, str]:
    """Returns what must be equal on all of a worker's nodes."""
    return {
        "pdmesh's release": f"{version('pdmesh')} (source {_source_digest()})",
        "torch's release": version("torch").partition("+")[0],
        **shared_settings(settings),
    }


def _source_digest() -> str:
    """Two checkouts of one version may differ in their calls' types and in their collectives."""
    root = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for package in RANK_PACKAGES:
        for file in sorted((root / package).rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:8]


def describe_exit(error: BaseException | None) -> NodeExit:
    """A cancellation is how SIGINT stops a process, and is no failure."""
    if error is None or isinstance(error, asyncio.CancelledError):
        return NodeExit()
    if isinstance(error, ExitError):
        return NodeExit(code=error.exit_code, message=str(error))
    return NodeExit(code=ExitError.exit_code, message=f"{type(error).__name__}: {error}")


def exit_error(node: str, reason: NodeExit) -> ExitError:
    """Returns the error that ends this node, now that the other end has failed."""
    error = ExitError(f"{node} has stopped: {reason.message}")
    error.exit_code = reason.code
    return error
