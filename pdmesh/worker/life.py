"""A worker's state as its peers follow it, and its way out."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator

from pdmesh.errors import ExitError

log = logging.getLogger(__name__)


class Life:
    def __init__(self) -> None:
        self.drain = asyncio.Event()
        """Set once it has been asked to drain."""
        self.exit_error: ExitError | None = None
        """What it exits with once it has drained."""
        self.ended = asyncio.Event()
        self.num_calls = 0
        self._idle = asyncio.Event()
        self._changed = asyncio.Event()

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """Around work that a drain waits for."""
        self.num_calls += 1
        try:
            yield
        finally:
            self.num_calls -= 1
            if not self.num_calls:
                self._idle.set()

    def note_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def follow(self, report: Callable[[], Awaitable[None]]) -> None:
        """Reports now and after each change, until the end. Changes meanwhile coalesce."""
        while not self.ended.is_set():
            changed = self._changed
            await report()
            await changed.wait()

    async def finish_calls(self, timeout_s: float) -> None:
        try:
            async with asyncio.timeout(timeout_s):
                while self.num_calls:
                    self._idle.clear()
                    await self._idle.wait()
        except TimeoutError:
            message = "leaving %d requests unfinished after %g s (drain_timeout_s)"
            log.warning(message, self.num_calls, timeout_s)
        self.ended.set()
        self.note_change()
