"""Limits what a gateway takes on, and moves or ends answers when something drains."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from pdmesh.errors import Code, RequestError

from .quotas import Quotas, Reservation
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
        self._quotas = Quotas(lambda: router.capacity() + max_queued)
        self._streams: dict[FailoverStream, None] = {}
        """The running answers, as an ordered set with the oldest first."""
        self._is_draining = False

    @property
    def num_answers(self) -> int:
        return self._quotas.num_answers

    def why_not_ready(self) -> str | None:
        return SHUTTING_DOWN if self._is_draining else self._router.why_not_ready()

    @contextmanager
    def reserving(self, tenant: str) -> Iterator[Reservation]:
        """Raises at once if the tenant has no place left, so that its request need not be read."""
        self._check_not_draining()
        self._quotas.check_places(tenant, 1)
        reservation = Reservation(self._quotas, tenant)
        try:
            yield reservation
        finally:
            reservation.release()

    @contextmanager
    def admitted(self, reservation: Reservation) -> Iterator[None]:
        """Within the block, the request has a place, and a drain waits for it."""
        self._check_not_draining()
        with reservation.answering():
            yield

    def _check_not_draining(self) -> None:
        if self._is_draining:
            raise RequestError(Code.UNAVAILABLE, SHUTTING_DOWN)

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
