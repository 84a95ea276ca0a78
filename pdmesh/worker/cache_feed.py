"""Tells watchers what a worker's prefix caches hold."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import islice
from typing import NoReturn

from pdmesh.kv.allocator import PageAllocator
from pdmesh.v1.worker_pb2 import WatchCacheResponse

KEYS_IN_MESSAGE = 16384
PAUSE_S = 0.05


class _Watcher:
    def __init__(self, pools: Sequence[PageAllocator]) -> None:
        self.changes = [dict.fromkeys(pool.keys, True) for pool in pools]
        """By replica. A change that undoes an unsent one drops it, so the pools bound these."""
        self.changed = asyncio.Event()


class CacheFeed:
    def __init__(self, pools: Sequence[PageAllocator]) -> None:
        """`pools` has the first of each replica."""
        self._pools = pools
        self._watchers: set[_Watcher] = set()
        for replica, pool in enumerate(pools):
            pool.on_key = partial(self._note, replica)

    def _note(self, replica: int, key: bytes, is_known: bool) -> None:
        for watcher in self._watchers:
            if watcher.changes[replica].pop(key, None) is None:
                watcher.changes[replica][key] = is_known
                watcher.changed.set()

    async def watch(self, send: Callable[[WatchCacheResponse], Awaitable[None]]) -> NoReturn:
        self._watchers.add(watcher := _Watcher(self._pools))
        try:
            while True:
                watcher.changed.clear()
                for replica, changes in enumerate(watcher.changes):
                    while keys := list(islice(changes, KEYS_IN_MESSAGE)):
                        message = WatchCacheResponse(replica=replica)
                        for key in keys:
                            (message.added if changes.pop(key) else message.removed).append(key)
                        await send(message)
                await asyncio.sleep(PAUSE_S)
                await watcher.changed.wait()
        finally:
            self._watchers.remove(watcher)
