"""Limits what a gateway takes on, and moves or ends answers when something drains."""

import asyncio
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from pdmesh.errors import Code, RequestError
from pdmesh.tasks import together

from .quotas import Quotas, Reservation
from .routing.router import Router
from .streaming.failover import FailoverStream

log = logging.getLogger(__name__)

POLL_S = 0.1
HANDOVER_INTERVAL_S = 0.005
"""This pause lets each handover count towards its new worker's load before the next is routed."""
SHUTTING_DOWN = "this gateway is shutting down"


class Admission:
    """It counts answers, so a request with several choices counts once for each.

    Each model has its own places. With several models, a request waits in a lobby until its body
    has said which model it is for.
    """

    def __init__(self, routers: Sequence[Router]) -> None:
        self._routers = routers
        self._quotas = {
            each.model_name: Quotas(each.num_places, each.model_name) for each in routers
        }
        self._lobby = self._quotas[routers[0].model_name]
        if len(routers) > 1:
            self._lobby = Quotas(lambda: sum(router.num_places() for router in routers))
        self._streams: dict[FailoverStream, None] = {}
        """The running answers, as an ordered set with the oldest first."""
        self._is_draining = False

    @property
    def num_answers(self) -> int:
        return sum(quotas.num_answers for quotas in {self._lobby, *self._quotas.values()})

    def num_answers_of(self, router: Router) -> int:
        return self._quotas[router.model_name].num_answers

    def why_not_ready(self) -> str | None:
        """Once every model has started, one that can serve is enough.

        Otherwise one model's outage would take the gateway, with all the others, off its balancer.
        """
        routers = self._routers
        if self._is_draining or len(routers) == 1:
            return self.why_model_not_ready(routers[0])
        reasons = {router.model_name: router.why_still_starting() for router in routers}
        if not any(reasons.values()):
            reasons = {router.model_name: router.why_not_ready() for router in routers}
            if not all(reasons.values()):
                return None
        return "; ".join(f"{name}: {reason}" for name, reason in reasons.items() if reason)

    def why_model_not_ready(self, router: Router) -> str | None:
        return SHUTTING_DOWN if self._is_draining else router.why_not_ready()

    @contextmanager
    def reserving(self, tenant: str) -> Iterator[Reservation]:
        """Raises at once if the tenant has no place left, so that its request need not be read."""
        reservation = Reservation(self._lobby, tenant)
        try:
            self._check_not_draining()
            self._lobby.check_places(tenant, 1)
            yield reservation
        except RequestError as error:
            error.model_name = reservation.model_name
            raise
        finally:
            reservation.release()

    @contextmanager
    def admitted(self, reservation: Reservation) -> Iterator[None]:
        """Within the block, the request has a place, and a drain waits for it."""
        try:
            self._check_not_draining()
            with reservation.answering():
                yield
        except RequestError as error:
            error.model_name = reservation.model_name
            raise

    def why_full(self, reservation: Reservation) -> dict[str, str]:
        """Returns, by name, the models that would refuse a request that is in the lobby."""
        if reservation.model_name:
            return {}
        return {
            name: quotas.describe_queue()
            for name, quotas in self._quotas.items()
            if not quotas.has_place(reservation.tenant)
        }

    def assign(self, reservation: Reservation, model_name: str) -> None:
        """Moves an admitted request from the lobby to its model, or raises if that is full."""
        reservation.move_to(self._quotas[model_name])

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

    async def run_handovers(self, delay_s: float) -> None:
        """Moves answers off workers that are switching, or have been draining for `delay_s`."""
        await together(*(self._run_handovers(router, delay_s) for router in self._routers))

    async def _run_handovers(self, router: Router, delay_s: float) -> NoReturn:
        while True:
            await router.has_draining.wait()
            await asyncio.sleep(POLL_S)
            for stream in list(self._streams):
                if _move_if_due(stream, router.model_name, delay_s):
                    await asyncio.sleep(HANDOVER_INTERVAL_S)

    async def drain(self, timeout_s: float) -> None:
        """Refuses new requests. An answer that hasn't finished in time ends with an error."""
        self._is_draining = True
        deadline = time.monotonic() + timeout_s
        self._routers[0].changed.set()  # This makes gRPC health follow the new readiness.
        if self.num_answers:
            log.info("draining, with %d answers running", self.num_answers)
        while self.num_answers and time.monotonic() < deadline:
            await asyncio.sleep(POLL_S)
        for stream in list(self._streams):
            stream.stop(RequestError(Code.UNAVAILABLE, f"{SHUTTING_DOWN} (drain_timeout_s)"))


def _move_if_due(stream: FailoverStream, model_name: str, delay_s: float) -> bool:
    """Returns whether the stream has left a decode worker, or a prefill worker's queue."""
    decision = stream.decision
    if not decision or decision.decode_worker.info.served_model_name != model_name:
        return False
    decode = decision.decode_worker
    if decode.draining_since is not None:
        is_due = decode.is_switching or time.monotonic() - decode.draining_since >= delay_s
        return is_due and stream.hand_over()
    prefill = decision.awaited_prefill
    return prefill is not None and prefill.is_switching and stream.reroute()
