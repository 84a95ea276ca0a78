"""A worker as the gateway knows it: its record, its load, and what it has cached."""

import asyncio
import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import grpc

from pdmesh.kv.prefix import extend_keys
from pdmesh.rpc.breaker import Breaker
from pdmesh.rpc.roster import Contact
from pdmesh.v1.worker_pb2 import (
    ROLE_DECODE,
    WORKER_STATE_READY,
    WatchCacheRequest,
    WatchCacheResponse,
    WorkerRecord,
)
from pdmesh.v1.worker_pb2_grpc import WorkerStub

RETRY_S = 1.0
MAX_CACHE_KEYS = 1 << 24
_TURNS = itertools.count(1)


@dataclass(eq=False)
class Member:
    """One incarnation of a worker."""

    contact: Contact
    obstacle: str = ""
    """Why this gateway can't use it, ready or not."""
    sent: Counter[int] = field(default_factory=Counter)
    """By replica, this gateway's load on it: requests on decode, prompt tokens on prefill."""
    last_turns: Counter[int] = field(default_factory=Counter)
    cached: dict[int, set[bytes]] = field(default_factory=lambda: defaultdict(set))
    watch: asyncio.Task[None] | None = None
    breaker: Breaker = field(default_factory=Breaker)
    """While it is open the worker is the last choice. So bad requests can't close the mesh."""
    draining_since: float | None = None

    @property
    def record(self) -> WorkerRecord:
        return self.contact.record

    @property
    def places_per_replica(self) -> int:
        info = self.record.info
        return info.max_running_requests // max(1, info.num_replicas)

    @property
    def is_decode(self) -> bool:
        return self.record.info.role == ROLE_DECODE

    @property
    def is_usable(self) -> bool:
        """Only decode workers need to reach a prefill worker, and they report on that."""
        is_ready = self.record.status.state == WORKER_STATE_READY and not self.obstacle
        return is_ready and (self.contact.is_reachable or not self.is_decode)

    async def watch_cache(self) -> None:
        while True:
            with contextlib.suppress(grpc.RpcError):
                call = WorkerStub(self.contact.channel).WatchCache(WatchCacheRequest())
                async for changes in call:
                    if not self._apply(changes):
                        call.cancel()
                        break
            self.cached.clear()
            await asyncio.sleep(RETRY_S)

    def _apply(self, changes: WatchCacheResponse) -> bool:
        """False if the worker claims more than it can hold."""
        if changes.replica >= max(1, self.record.info.num_replicas):
            return False
        keys = self.cached[changes.replica]
        keys.update(changes.added)
        keys.difference_update(changes.removed)
        return len(keys) <= min(MAX_CACHE_KEYS, 2 * self.record.status.pages_total)


class Prompt:
    def __init__(self, token_ids: Sequence[int], salt: str = "") -> None:
        self.token_ids = token_ids
        self._salt = salt
        self._keys: dict[int, list[bytes]] = {}

    def cached_tokens(self, known: set[bytes], page_size: int) -> int:
        """Up to its last known page. A window's earlier pages needn't be there."""
        count = len(self.token_ids) // page_size
        keys = extend_keys(
            self._keys.setdefault(page_size, []), self.token_ids, count, page_size, self._salt
        )
        return page_size * next((n for n in range(count, 0, -1) if keys[n - 1] in known), 0)


@dataclass(frozen=True)
class Target:
    """One replica of a worker, as a choice for one prompt."""

    member: Member
    replica: int
    uncached_tokens: int

    @classmethod
    def each_of(cls, member: Member, prompt: Prompt) -> list["Target"]:
        info, targets = member.record.info, []
        for replica in range(max(1, info.num_replicas)):
            known = member.cached.get(replica)
            cached = prompt.cached_tokens(known, info.geometries[0].page_size) if known else 0
            targets.append(cls(member, replica, len(prompt.token_ids) - cached))
        return targets

    @property
    def load(self) -> int:
        """The worker's report is late, but covers other gateways."""
        loads = self.member.record.status.replicas[self.replica : self.replica + 1]
        name = "requests_active" if self.member.is_decode else "prompt_tokens_pending"
        return max([self.member.sent[self.replica], *(getattr(load, name) for load in loads)])

    @property
    def last_turn(self) -> int:
        return self.member.last_turns[self.replica]

    def charge(self, load: int) -> None:
        self.member.sent[self.replica] += load

    def take_turn(self) -> None:
        self.member.last_turns[self.replica] = next(_TURNS)
