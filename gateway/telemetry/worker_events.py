"""Notes when a worker joins, leaves, is lost, returns or changes its role, by the worker's id."""

import time
from collections import deque
from dataclasses import dataclass
from typing import Literal

from pdmesh.membership.records import ROLE_NAMES
from pdmesh.membership.registry import RemoteWorker
from pdmesh.v1.worker_pb2 import WORKER_STATE_DRAINING, WORKER_STATE_STARTING

MAX_EVENTS = 200
MAX_DEPARTED = 1024
MAX_REASON_CHARACTERS = 500

Kind = Literal["joined", "left", "lost", "returned", "switched"]


@dataclass(frozen=True)
class WorkerEvent:
    time: float
    kind: Kind
    worker: str
    role: str
    """After a switch, this is the new role."""
    model: str
    reason: str = ""


class WorkerEvents:
    """An incarnation counts from when it has started, so one that fails to start has no event."""

    def __init__(self) -> None:
        self.recent: deque[WorkerEvent] = deque(maxlen=MAX_EVENTS)
        self._remotes: dict[str, RemoteWorker] = {}
        """The incarnations that have started and haven't gone."""
        self._arrivals: dict[str, tuple[str, WorkerEvent]] = {}
        """For each present id, its newest incarnation and the event with which that arrived."""
        self._departures: dict[str, WorkerEvent] = {}
        """For each absent id, the event with which it went, oldest first."""

    def on_worker(self, incarnation: str, remote: RemoteWorker | None) -> None:
        """The worker registry calls this at each change. None means that the worker is gone."""
        if remote is None:
            if gone := self._remotes.pop(incarnation, None):
                self._on_departure(incarnation, gone)
        elif (
            incarnation not in self._remotes and remote.record.status.state != WORKER_STATE_STARTING
        ):
            self._remotes[incarnation] = remote
            self._on_arrival(incarnation, remote)

    def lost(self) -> list[WorkerEvent]:
        """Returns the workers that went without draining and haven't returned, newest first."""
        return [event for event in reversed(self._departures.values()) if event.kind == "lost"]

    def returned_at(self, worker_id: str, incarnation: str) -> float | None:
        """Returns when this incarnation took the place of a lost one, if it did."""
        newest, arrival = self._arrivals.get(worker_id, ("", None))
        if arrival and arrival.kind == "returned" and newest == incarnation:
            return arrival.time
        return None

    def _on_arrival(self, incarnation: str, remote: RemoteWorker) -> None:
        info = remote.record.info
        earlier_incarnation, _ = self._arrivals.get(info.id, ("", None))
        # A new incarnation may arrive before the gateway has given up the old one.
        if earlier_incarnation in self._remotes:
            self._on_departure(earlier_incarnation, self._remotes[earlier_incarnation])
        earlier = self._departures.pop(info.id, None)
        if earlier and earlier.role != ROLE_NAMES[info.role]:
            event = _event("switched", remote, info.switch_reason)
        else:
            event = _event("returned" if earlier and earlier.kind == "lost" else "joined", remote)
        self._arrivals[info.id] = incarnation, event
        self.recent.append(event)

    def _on_departure(self, incarnation: str, remote: RemoteWorker) -> None:
        record = remote.record
        newest, _ = self._arrivals.get(record.info.id, ("", None))
        if newest != incarnation:
            return
        del self._arrivals[record.info.id]
        event = _event("left" if record.status.state == WORKER_STATE_DRAINING else "lost", remote)
        self._departures[record.info.id] = event
        if len(self._departures) > MAX_DEPARTED:
            del self._departures[next(iter(self._departures))]
        if not record.status.next_role:  # A switch has one event, when the worker is back.
            self.recent.append(event)


def _event(kind: Kind, remote: RemoteWorker, reason: str = "") -> WorkerEvent:
    info = remote.record.info
    reason = reason[:MAX_REASON_CHARACTERS]
    return WorkerEvent(
        time.time(), kind, info.id, ROLE_NAMES[info.role], info.served_model_name, reason
    )
