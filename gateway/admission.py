"""The requests that a gateway has taken on: how many may be, and what a drain does to them."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from pdmesh.errors import Code, RequestError

from .relay import Relay
from .router import Router

log = logging.getLogger(__name__)

POLL_S = 0.1
MOVE_INTERVAL_S = 0.005
"""So that each move is charged to its new worker before the next is chosen."""
SHUTTING_DOWN = "this gateway is shutting down"


class Admission:
    def __init__(self, router: Router, max_queued: int) -> None:
        self._router = router
        self._max_queued = max_queued
        self.num_answers = 0
        self.relays: dict[Relay, None] = {}
        """Oldest first."""
        self.is_draining = False

    def why_not_ready(self) -> str | None:
        return SHUTTING_DOWN if self.is_draining else self._router.why_not_ready()

    def check(self, num_answers: int = 1) -> None:
        """It costs little, so that it can come before a request is even read."""
        if self.is_draining:
            raise RequestError(Code.UNAVAILABLE, SHUTTING_DOWN)
        beyond = self.num_answers + num_answers - self._max_queued
        if self.num_answers and beyond > 0 and beyond > self._router.places():
            message = f"{self.num_answers} answers are under way or waiting (max_queued_requests)"
            raise RequestError(Code.OVERLOADED, message)

    @contextmanager
    def admitted(self, num_answers: int) -> Iterator[None]:
        self.check(num_answers)
        self.num_answers += num_answers
        try:
            yield
        finally:
            self.num_answers -= num_answers

    @contextmanager
    def holding(self, relay: Relay) -> Iterator[None]:
        self.relays[relay] = None
        try:
            yield
        finally:
            del self.relays[relay]

    async def hand_over(self, delay_s: float) -> NoReturn:
        """Moves requests away from workers that have been draining for this long."""
        while True:
            await self._router.has_draining.wait()
            await asyncio.sleep(POLL_S)
            for relay in list(self.relays):
                since = relay.member.draining_since if relay.member else None
                if since is not None and time.monotonic() - since >= delay_s and relay.hand_over():
                    await asyncio.sleep(MOVE_INTERVAL_S)

    async def drain(self, timeout_s: float) -> None:
        """Takes no more. Whatever hasn't finished in time ends with an error."""
        self.is_draining, deadline = True, time.monotonic() + timeout_s
        self._router.changed.set()
        if self.num_answers:
            log.info("draining, with %d answers under way", self.num_answers)
        while self.num_answers and time.monotonic() < deadline:
            await asyncio.sleep(POLL_S)
        for relay in list(self.relays):
            relay.stop(RequestError(Code.UNAVAILABLE, f"{SHUTTING_DOWN} (drain_timeout_s)"))
