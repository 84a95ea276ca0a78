"""Decides when a request goes to vLLM, whose own queue has neither the limits nor a fair order.

vLLM serves what it is given in order of arrival. So it is given only enough prompts to keep its
next steps full, and the rest wait here, where they can be passed.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from pdmesh.engine.fair_queue import FairQueue
from pdmesh.engine.request import EngineRequest, RequestKind
from pdmesh.errors import Code, RequestError
from pdmesh.kv_transfer.protocol.peer_quota import exceeds_peer_quota
from pdmesh.quota import FairQuota

STEPS_AHEAD = 2
"""vLLM may plan a step while the one before it runs, so it needs this many steps' prompts."""


@dataclass(frozen=True)
class AdmissionLimits:
    max_running: int
    max_waiting: int
    max_receiving: int
    pool_tokens: int
    chunk_tokens: int


class RequestProgress(Protocol):
    @property
    def request(self) -> EngineRequest: ...

    @property
    def state(self) -> str: ...

    @property
    def prompt_tokens_pending(self) -> int: ...

    @property
    def num_new_tokens(self) -> int: ...


class Place:
    """A request's place in the fair queue, and then among those that vLLM has."""

    def __init__(self, progress: RequestProgress, num_cached: int) -> None:
        self.progress = progress
        self.request = request = progress.request
        self.tenant = request.tenant
        self.priority = request.priority
        self.arrival = request.arrival
        self.is_resumed = request.is_resumed
        self.prompt_tokens_left = len(request.token_ids) - num_cached
        self.is_receiving = request.kind is RequestKind.RECEIVED
        """Whether it counts against `max_receiving`, as it does until its handoff is confirmed."""
        self.has_turn = asyncio.Event()


class Admission:
    def __init__(self, limits: AdmissionLimits) -> None:
        self.limits = limits
        self._queue = FairQueue[Place]()
        self._places: set[Place] = set()
        self._passed: set[Place] = set()

    @contextlib.contextmanager
    def queued(self, progress: RequestProgress, num_cached: int) -> Iterator[Place]:
        """`num_cached` is the number of the prompt's tokens that the prefix cache has now."""
        place = Place(progress, num_cached)
        if not place.is_resumed:
            self._check_room(place.tenant)
        self._places.add(place)
        self._queue.add(place)
        try:
            self.let_pass()
            yield place
        finally:
            self._places.remove(place)
            self._passed.discard(place)
            self._queue.discard(place)
            self._queue.charge(place, progress.num_new_tokens)
            self.let_pass()

    def _check_room(self, tenant: str) -> None:
        """The requests that wait for blocks inside vLLM count too."""
        waiting = FairQuota()
        for place in self._places:
            if place.progress.state == "waiting":
                waiting.take(place.tenant)
        if not waiting.has_room(tenant, 1, self.limits.max_waiting):
            message = f"{waiting.total} requests are already waiting (max_queued_requests)"
            raise RequestError(Code.OVERLOADED, message)

    def on_received(self, place: Place) -> None:
        place.is_receiving = False
        self.let_pass()

    def let_pass(self) -> None:
        """Gives a turn to each request that can have one. Call it when a prompt has advanced."""
        limits = self.limits
        if len(self._passed) in (limits.max_running, len(self._places)):
            return
        peers_over_quota: set[str] = set()
        tenants_without_handoff: set[str] = set()
        receiving = [place for place in self._passed if place.is_receiving]
        backlog_tokens = sum(map(_tokens_pending, self._passed))
        for place in self._queue.ranked():
            if place.is_receiving:
                if place.tenant in tenants_without_handoff:
                    continue
                if not self._queue.may_start_handoff(place, receiving, limits.max_receiving):
                    tenants_without_handoff.add(place.tenant)
                    continue
                receiving.append(place)
            elif backlog_tokens >= STEPS_AHEAD * limits.chunk_tokens:
                continue
            elif place.request.peer in peers_over_quota or self._exceeds_peer_quota(place.request):
                peers_over_quota.add(place.request.peer)
                continue
            backlog_tokens += _tokens_pending(place)
            self._queue.serve_whole(place)
            self._passed.add(place)
            place.has_turn.set()
            if len(self._passed) == limits.max_running:
                break

    def _exceeds_peer_quota(self, request: EngineRequest) -> bool:
        if not request.peer:
            return False
        passed = (place.request for place in self._passed)
        held = [len(other.token_ids) for other in passed if other.peer == request.peer]
        limits = self.limits
        wanted = len(request.token_ids)
        return exceeds_peer_quota(held, wanted, limits.pool_tokens, limits.max_running)


def _tokens_pending(place: Place) -> int:
    """Until vLLM has looked the prompt up in its cache, the worker's own estimate holds."""
    return min(place.progress.prompt_tokens_pending, place.prompt_tokens_left)
