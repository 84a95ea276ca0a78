"""Streams the changes to a worker's prefix caches, for the gateways' cache-aware routing."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import islice
from typing import NoReturn

from pdmesh.engine.interface import Replica
from pdmesh.v1.worker_pb2 import WatchCacheResponse

MAX_KEYS_PER_MESSAGE = 16384
BATCH_INTERVAL_S = 0.05


class _Subscriber:
    def __init__(self, replicas: Sequence[Replica]) -> None:
        self.unsent = [dict.fromkeys(replica.cache_keys, True) for replica in replicas]
        """For each replica, whether each key was added (True) or removed (False).

        An event that undoes an unsent one cancels it, so the cache's size bounds these.
        """
        self.has_events = asyncio.Event()


class KvEventPublisher:
    def __init__(self, replicas: Sequence[Replica]) -> None:
        self._replicas = replicas
        self._subscribers: set[_Subscriber] = set()
        for index, replica in enumerate(replicas):
            replica.watch_cache(partial(self._on_event, index))

    def _on_event(self, replica: int, key: bytes, is_added: bool) -> None:
        for subscriber in self._subscribers:
            unsent = subscriber.unsent[replica]
            if key in unsent:
                del unsent[key]
            else:
                unsent[key] = is_added
                subscriber.has_events.set()

    async def stream(self, send: Callable[[WatchCacheResponse], Awaitable[None]]) -> NoReturn:
        """Sends every key that is cached now, and then the changes."""
        subscriber = _Subscriber(self._replicas)
        self._subscribers.add(subscriber)
        try:
            while True:
                subscriber.has_events.clear()
                for replica, unsent in enumerate(subscriber.unsent):
                    while unsent:
                        await send(_take_message(replica, unsent))
                await asyncio.sleep(BATCH_INTERVAL_S)
                await subscriber.has_events.wait()
        finally:
            self._subscribers.remove(subscriber)


def _take_message(replica: int, unsent: dict[bytes, bool]) -> WatchCacheResponse:
    message = WatchCacheResponse(replica=replica)
    for key in list(islice(unsent, MAX_KEYS_PER_MESSAGE)):
        if unsent.pop(key):
            message.added.append(key)
        else:
            message.removed.append(key)
    return message
