"""Orders the requests that wait on a replica, whatever its engine.

Between tenants, the one that has been served the fewest tokens goes first. Within a tenant, the
lowest `priority` goes first, and then the prompt with the fewest tokens left. So that nothing
starves, a tenant's oldest request goes first once it has been passed MAX_PASSES times.

A *turn* is a step in which a prompt is computed, or the start of its handoff.
"""

import heapq
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

MAX_PASSES = 7
RESERVED_HANDOFF_SHARE = 0.25
"""This share of the places for handoffs is kept for requests that few others would go before."""


class Queued(Protocol):
    @property
    def tenant(self) -> str: ...

    @property
    def priority(self) -> int: ...

    @property
    def arrival(self) -> int: ...

    @property
    def is_resumed(self) -> bool:
        """A request that has been admitted before goes ahead of all new ones."""

    @property
    def prompt_tokens_left(self) -> int:
        """The prompt tokens that must yet be computed or received, as far as is known."""


Item = TypeVar("Item", bound=Queued)


@dataclass
class _Tenant(Generic[Item]):
    tokens_served: int
    items: dict[Item, None] = field(default_factory=dict)
    """An ordered set, with the request that has been here longest first."""
    num_passes: int = 0
    """The turns that the tenant's other requests have had since its oldest had one."""

    @property
    def overdue(self) -> Item | None:
        return next(iter(self.items)) if self.num_passes >= MAX_PASSES else None

    def ranked(self) -> list[Item]:
        overdue = self.overdue

        def rank(item: Item) -> tuple[bool, bool, int, int, int]:
            is_new = not item.is_resumed
            return is_new, item is not overdue, item.priority, item.prompt_tokens_left, item.arrival

        return sorted(self.items, key=rank)


class FairQueue(Generic[Item]):
    def __init__(self) -> None:
        self._tenants: dict[str, _Tenant[Item]] = {}
        """A tenant is here only while it has requests here, so it can't save up a claim."""

    def add(self, item: Item) -> None:
        if item.tenant not in self._tenants:
            least_served = min((each.tokens_served for each in self._tenants.values()), default=0)
            self._tenants[item.tenant] = _Tenant(least_served)
        self._tenants[item.tenant].items[item] = None

    def discard(self, item: Item) -> None:
        if tenant := self._tenants.get(item.tenant):
            tenant.items.pop(item, None)
            if not tenant.items:
                del self._tenants[item.tenant]

    def charge(self, item: Queued, num_tokens: int) -> None:
        """Counts prompt or output tokens against the request's tenant."""
        if tenant := self._tenants.get(item.tenant):
            tenant.tokens_served += num_tokens

    def on_turn(self, item: Item) -> None:
        tenant = self._tenants[item.tenant]
        is_oldest = item is next(iter(tenant.items))
        tenant.num_passes = 0 if is_oldest else tenant.num_passes + 1

    def serve_whole(self, item: Item) -> None:
        """Takes out a request whose whole prompt is served in one turn."""
        self.on_turn(item)
        self.charge(item, item.prompt_tokens_left)
        self.discard(item)

    def ranked(self) -> Iterator[Item]:
        """Yields the requests in the order in which they would be served. They may be discarded."""
        by_tenant = [_with_start_tags(each) for each in self._tenants.values()]
        return (item for _, item in heapq.merge(*by_tenant, key=lambda tagged: tagged[0]))

    def may_start_handoff(self, item: Item, receiving: Collection[Item], limit: int) -> bool:
        """Whether a request may have one of `limit` places, beside those that are `receiving`.

        Long prompts that held every place would keep a short one from the prefill worker's queue,
        where it could pass them. The same goes for one tenant's prompts and another's.
        """
        num_reserved = int(limit * RESERVED_HANDOFF_SHARE)
        if len(receiving) >= limit:
            return False
        if len(receiving) < limit - num_reserved:
            return True
        if item.is_resumed or item is self._tenants[item.tenant].overdue:
            return True
        urgency = item.priority, item.prompt_tokens_left
        num_ahead = sum(
            other.tenant == item.tenant and (other.priority, other.prompt_tokens_left) <= urgency
            for other in receiving
        )
        return num_ahead < num_reserved


def _with_start_tags(tenant: _Tenant[Item]) -> list[tuple[tuple[bool, int, int], Item]]:
    """A request's tag has what its tenant will have been served by the time its turn comes."""
    tagged = []
    tokens_served = tenant.tokens_served
    for item in tenant.ranked():
        tagged.append(((not item.is_resumed, tokens_served, item.arrival), item))
        tokens_served += item.prompt_tokens_left
    return tagged
