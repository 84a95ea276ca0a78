"""Decides when a request goes to vLLM. It keeps the limits that vLLM's own queue doesn't have."""

import asyncio
import bisect
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from pdmesh.engine.request import EngineRequest, RequestKind
from pdmesh.errors import Code, RequestError
from pdmesh.kv_transfer.protocol.peer_quota import exceeds_peer_quota


@dataclass(frozen=True)
class AdmissionLimits:
    max_running: int
    max_waiting: int
    max_receiving: int
    pool_tokens: int


@dataclass(eq=False)
class Place:
    request: EngineRequest
    is_receiving: bool
    """Whether it counts against `max_receiving`, as it does until its handoff is confirmed."""
    has_turn: asyncio.Event = field(default_factory=asyncio.Event)


class Admission:
    def __init__(self, limits: AdmissionLimits) -> None:
        self._limits = limits
        self._waiting: list[Place] = []
        """The oldest is first."""
        self._passed: set[Place] = set()

    @contextlib.asynccontextmanager
    async def queued(self, request: EngineRequest, num_waiting: int) -> AsyncIterator[Place]:
        """`num_waiting` also counts the requests that wait inside vLLM."""
        if num_waiting >= self._limits.max_waiting and not request.is_resumed:
            message = f"{num_waiting} requests are already waiting (max_queued_requests)"
            raise RequestError(Code.OVERLOADED, message)
        place = Place(request, request.kind is RequestKind.RECEIVED)
        bisect.insort(self._waiting, place, key=lambda other: other.request.arrival)
        try:
            self._let_pass()
            yield place
        finally:
            if place in self._passed:
                self._passed.remove(place)
            else:
                self._waiting.remove(place)
            self._let_pass()

    def on_received(self, place: Place) -> None:
        place.is_receiving = False
        self._let_pass()

    def _let_pass(self) -> None:
        limits = self._limits
        peers_over_quota: set[str] = set()
        num_receiving = sum(place.is_receiving for place in self._passed)
        for place in self._waiting:
            request = place.request
            if len(self._passed) >= limits.max_running:
                break
            if place.is_receiving:
                if num_receiving >= limits.max_receiving:
                    continue
                num_receiving += 1
            elif request.peer in peers_over_quota or self._exceeds_peer_quota(request):
                peers_over_quota.add(request.peer)
                continue
            self._passed.add(place)
            place.has_turn.set()
        self._waiting = [place for place in self._waiting if place not in self._passed]

    def _exceeds_peer_quota(self, request: EngineRequest) -> bool:
        if not request.peer:
            return False
        passed = (place.request for place in self._passed)
        held = [len(other.token_ids) for other in passed if other.peer == request.peer]
        limits = self._limits
        wanted = len(request.token_ids)
        return exceeds_peer_quota(held, wanted, limits.pool_tokens, limits.max_running)
