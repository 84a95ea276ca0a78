"""A worker as the gateway knows it: its record, and the load on each of its replicas."""

import asyncio
import weakref
from dataclasses import dataclass, field

from pdmesh.handoff.pairings import is_fake
from pdmesh.rpc.breaker import Breaker
from pdmesh.rpc.roster import Contact
from pdmesh.v1.worker_pb2 import ROLE_DECODE, WORKER_STATE_READY, WorkerRecord

from .feed import Feed
from .seats import SeatTable


class Seat:
    """One replica. Its row is its own for as long as any request refers to it."""

    def __init__(self, member: "Member", replica: int, table: SeatTable) -> None:
        self.member = member
        self.replica = replica
        self.table = table
        self.row = table.add()
        weakref.finalize(self, table.remove, self.row)

    @property
    def sent(self) -> int:
        return int(self.table.sent[self.row])

    @property
    def load(self) -> int:
        return max(self.sent, int(self.table.reported[self.row]))

    def charge(self, load: int) -> None:
        self.table.sent[self.row] += load


@dataclass(eq=False, slots=True)
class Member:
    """One incarnation of a worker."""

    contact: Contact
    incarnation: str
    is_decode: bool
    _table: SeatTable
    obstacle: str = ""
    """Why this gateway can't use it, ready or not."""
    watch: asyncio.Task[None] | None = None
    _breaker: Breaker = field(default_factory=Breaker)
    """While it is open the worker is the last choice. So bad requests can't close the mesh."""
    draining_since: float | None = None
    # Routing reads these for every worker, and a record's fields are slow to read.
    seats: list[Seat] = field(default_factory=list)
    agreed: frozenset[str] = frozenset()
    """The prefill incarnations that it can read from."""
    context_length: int = 0
    is_fake: bool = False
    is_usable: bool = False
    _standing: object = None
    _feed: Feed | None = None

    @classmethod
    def of(cls, incarnation: str, contact: Contact, table: SeatTable) -> "Member":
        return cls(contact, incarnation, contact.record.info.role == ROLE_DECODE, table)

    @property
    def record(self) -> WorkerRecord:
        return self.contact.record

    @property
    def places_per_replica(self) -> int:
        info = self.record.info
        return info.max_running_requests // max(1, info.num_replicas)

    @property
    def feed(self) -> Feed:
        if not (self._feed and self._feed.is_open):
            self._feed = Feed(self.contact.channel)
        return self._feed

    def on_outcome(self, failed_at: float | None) -> None:
        if failed_at is None:
            self._breaker.on_success()
        else:
            self._breaker.on_failure(failed_at)
        for seat in self.seats:
            self._table.avoid_until[seat.row] = self._breaker.open_until

    def refresh(self) -> bool:
        """Reads its contact again. Returns whether more has changed than its load."""
        info, status, is_reachable = self.record.info, self.record.status, self.contact.is_reachable
        standing = status.epoch, status.state, is_reachable, self.obstacle, info.SerializeToString()
        if has_changed := standing != self._standing:
            self._standing = standing
            self.agreed = frozenset(
                p.prefill_incarnation for p in status.pairings if p.transport and not p.error
            )
            self.context_length, self.is_fake = info.context_length, is_fake(info)
            # Only decode workers need to reach a prefill worker, and they report on that.
            is_ready = status.state == WORKER_STATE_READY and not self.obstacle
            self.is_usable = is_ready and (is_reachable or not self.is_decode)
            self.seats = self.seats or [
                Seat(self, i, self._table) for i in range(max(1, info.num_replicas))
            ]
        loads = self.contact.loads
        name = "requests_active" if self.is_decode else "prompt_tokens_pending"
        for seat in self.seats:
            load = getattr(loads[seat.replica], name) if seat.replica < len(loads) else 0
            self._table.reported[seat.row] = load
        return has_changed
