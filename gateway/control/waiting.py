"""Waits for a change to show in what the router knows."""

import asyncio
from collections.abc import Callable

from pdmesh.errors import Code, RequestError
from pdmesh.kv_transfer.protocol.pairings import are_peers

from ..routing.router import Router

POLL_S = 0.02
LONGEST_CHANGE_S = 3600.0
"""A drain ends after the worker's own time limit, and a large model takes long to load."""


async def wait_for(
    is_done: Callable[[], object], what: str, timeout_s: float = LONGEST_CHANGE_S
) -> None:
    """`what` completes "timed out waiting for"."""
    try:
        async with asyncio.timeout(timeout_s):
            while not is_done():
                await asyncio.sleep(POLL_S)
    except TimeoutError:
        message = f"timed out after {timeout_s:g} s, waiting for {what}"
        raise RequestError(Code.UNAVAILABLE, message) from None


def is_serving(router: Router, worker_id: str, role: str) -> bool:
    """Whether the worker is usable in that role, and paired if there is any worker to pair with."""
    usable = [worker for worker in router.workers.values() if worker.is_usable]
    for worker in usable:
        if worker.id == worker_id and worker.role == role:
            peers = [
                other
                for other in usable
                if other.role != role and are_peers(worker.info, other.info)
            ]
            is_paired = any(
                peer.incarnation in worker.agreed_prefills
                or worker.incarnation in peer.agreed_prefills
                for peer in peers
            )
            if is_paired or not peers or worker.is_fake:
                return True
    return False
