"""Decides whose job runs next when all the threads or processes are busy."""

import asyncio
import heapq
from dataclasses import dataclass, field


@dataclass(order=True)
class _Waiter:
    finish: float
    """The virtual time at which the job would end if all its tenant's jobs ran side by side."""
    size: int = field(compare=False)
    turn: asyncio.Future[None] = field(compare=False)


@dataclass
class _TenantQueue:
    waiters: list[_Waiter] = field(default_factory=list)
    virtual_time: float = 0.0


class FairSemaphore:
    """Tenants take turns.

    A tenant's own jobs are in the order of weighted fair queueing, so a small job passes large
    ones, and a large one is passed only for as long as its size warrants.
    """

    def __init__(self, num_slots: int) -> None:
        self._num_free = num_slots
        self._queues: dict[str, _TenantQueue] = {}
        """The tenants that have jobs waiting. The first has the next turn."""

    async def acquire(self, tenant: str, size: int) -> None:
        if self._num_free:
            self._num_free -= 1
            return
        queue = self._queues.setdefault(tenant, _TenantQueue())
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(queue.waiters, _Waiter(queue.virtual_time + size, size, turn))
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.release()
            raise

    def release(self) -> None:
        while self._queues:
            tenant = next(iter(self._queues))
            queue = self._queues.pop(tenant)
            waiter = heapq.heappop(queue.waiters)
            if queue.waiters:
                queue.virtual_time += waiter.size / (len(queue.waiters) + 1)
                self._queues[tenant] = queue
            if not waiter.turn.cancelled():
                waiter.turn.set_result(None)
                return
        self._num_free += 1
