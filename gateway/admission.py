"""Limits how many answers a gateway takes on, and moves or ends them when something drains."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from pdmesh.errors import Code, RequestError

from .routing.router import Router
from .streaming.failover import FailoverStream

log = logging.getLogger(__name__)

POLL_S = 0.1
HANDOVER_INTERVAL_S = 0.005
"""This pause lets each handover count towards its new worker's load before the next is routed."""
SHUTTING_DOWN = "this gateway is shutting down"


class Admission:
    """It counts answers, so a request with several choices counts once for each."""

    def __init__(self, router: Router, max_queued: int) -> None:
        self._router = router
        self._max_queued = max_queued
        self._streams: dict[FailoverStream, None] = {}
        """The running answers, as an ordered set with the oldest first."""
        self._is_draining = False
        self.num_answers = 0

    def why_not_ready(self) -> str | None:
        return SHUTTING_DOWN if self._is_draining else self._router.why_not_ready()

    def check(self, num_answers: int = 1) -> None:
        """Raises if there is no room. It is cheap, so it can come before a request is even read."""
        if self._is_draining:
            raise RequestError(Code.UNAVAILABLE, SHUTTING_DOWN)
        if not self.num_answers:
            return  # An idle gateway takes one request of any size.
        num_beyond_queue = self.num_answers + num_answers - self._max_queued
        if num_beyond_queue > 0 and num_beyond_queue > self._router.capacity():
            message = f"{self.num_answers} answers are running or waiting (max_queued_requests)"
            raise RequestError(Code.OVERLOADED, message)

    @contextmanager
    def admitted(self, num_answers: int = 1) -> Iterator[None]:
        self.check(num_answers)
        self.num_answers += num_answers
        try:
            yield
        finally:
            self.num_answers -= num_answers

    @contextmanager
    def tracking(self, stream: FailoverStream) -> Iterator[None]:
        """Within the block, a drain can hand the stream over or stop it."""
        self._streams[stream] = None
        try:
            yield
        finally:
            del self._streams[stream]

    async def run_handovers(self, delay_s: float) -> NoReturn:
        """Moves answers away from workers that have been draining for `delay_s`."""
        while True:
            await self._router.has_draining.wait()
            await asyncio.sleep(POLL_S)
            for stream in list(self._streams):
                since = stream.worker.draining_since if stream.worker else None
                is_due = since is not None and time.monotonic() - since >= delay_s
                if is_due and stream.hand_over():
                    await asyncio.sleep(HANDOVER_INTERVAL_S)

    async def drain(self, timeout_s: float) -> None:
        """Refuses new requests. An answer that hasn't finished in time ends with an error."""
        self._is_draining = True
        deadline = time.monotonic() + timeout_s
        self._router.changed.set()  # This makes gRPC health follow the new readiness.
        if self.num_answers:
            log.info("draining, with %d answers running", self.num_answers)
        while self.num_answers and time.monotonic() < deadline:
            await asyncio.sleep(POLL_S)
        for stream in list(self._streams):
            stream.stop(RequestError(Code.UNAVAILABLE, f"{SHUTTING_DOWN} (drain_timeout_s)"))
