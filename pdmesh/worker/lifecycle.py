"""An incarnation's state, which its peers follow, and the calls that its drain waits for.

STARTING ──its role can serve──▶ READY ──drain──▶ DRAINING ──the last call ends──▶ end
    └─────────────────────────────drain──────────────────────────────────────────▶ end

At the end the worker exits or, if it drained for a switch, starts an incarnation of the other role.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass

from pdmesh.config.settings import WorkerSettings
from pdmesh.errors import Code, ExitError, RequestError
from pdmesh.v1.worker_pb2 import (
    WORKER_STATE_DRAINING,
    WORKER_STATE_READY,
    WORKER_STATE_STARTING,
    Role,
    WorkerState,
)

log = logging.getLogger(__name__)

DRAIN_NOTICE_S = 0.2
"""Even an idle worker stays this long, so that its peers don't take its drain for a failure."""


@dataclass(frozen=True)
class Switch:
    """A change of role that a worker has agreed to."""

    role: Role.ValueType
    settings: WorkerSettings
    reason: str


class Lifecycle:
    def __init__(
        self,
        incarnation: str,
        on_change: Callable[[], None],
        on_enter: Callable[[WorkerState.ValueType], Awaitable[None]],
    ) -> None:
        """`on_change` follows every change to the worker's record, and `on_enter` a new state."""
        self._incarnation = incarnation
        self._on_change = on_change
        self._on_enter = on_enter
        self.state = WORKER_STATE_STARTING
        self.epoch = 0
        """It counts the changes, so that a peer can tell which of two records is newer."""
        self.established = False
        """Whether it has ever paired or served. If so, it stays when all its peers refuse it."""
        self.drain_requested = asyncio.Event()
        self.switch: Switch | None = None
        """What the worker becomes once it has drained. Without this it exits."""
        self.exit_error: ExitError | None = None
        """The error that it exits with once it has drained."""
        self.ended = asyncio.Event()
        self.num_calls = 0
        self._idle = asyncio.Event()
        self._changed = asyncio.Event()

    async def become_ready(self) -> None:
        await self._enter(WORKER_STATE_READY)

    def drain_and_exit(self) -> None:
        """This overrules a switch that is under way."""
        if self.switch:
            self.switch = None
            self.note_change()
        self.drain_requested.set()

    def drain_and_fail(self, error: ExitError) -> None:
        self.exit_error = error
        self.drain_and_exit()

    def drain_and_switch(self, switch: Switch) -> None:
        if self.state != WORKER_STATE_READY or self.drain_requested.is_set():
            raise RequestError(Code.UNAVAILABLE, "the worker is starting or draining")
        self.switch = switch
        self.drain_requested.set()

    async def drain(self, timeout_s: float) -> None:
        """Takes no more requests, and waits for the calls under way."""
        log.info("draining, with %d requests under way", self.num_calls)
        await self._enter(WORKER_STATE_DRAINING)
        await asyncio.sleep(DRAIN_NOTICE_S)
        try:
            async with asyncio.timeout(timeout_s):
                while self.num_calls:
                    self._idle.clear()
                    await self._idle.wait()
        except TimeoutError:
            message = "leaving %d requests unfinished after %g s (drain_timeout_s)"
            log.warning(message, self.num_calls, timeout_s)
        self.ended.set()
        self._wake_followers()

    def check_incarnation(self, incarnation: str) -> None:
        """Refuses a call that is meant for an earlier worker at this address."""
        if incarnation not in ("", self._incarnation):
            raise RequestError(Code.UNAVAILABLE, "the worker has restarted")

    def check_accepting(self, incarnation: str) -> None:
        """Refuses a request unless this worker is ready, and is the one that the caller means."""
        self.check_incarnation(incarnation)
        if self.state != WORKER_STATE_READY:
            raise RequestError(Code.UNAVAILABLE, "the worker is not taking requests")

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """Surrounds work that a drain waits for."""
        self.num_calls += 1
        try:
            yield
        finally:
            self.num_calls -= 1
            if not self.num_calls:
                self._idle.set()

    def note_change(self) -> None:
        """The worker's state or its pairings have changed."""
        self.epoch += 1
        self._on_change()
        self._wake_followers()

    async def follow(self, report: Callable[[], Awaitable[None]]) -> None:
        """Reports now and after each change, until the end. Changes during a report coalesce."""
        while not self.ended.is_set():
            changed = self._changed
            await report()
            await changed.wait()

    async def _enter(self, state: WorkerState.ValueType) -> None:
        self.state = state
        self.note_change()
        await self._on_enter(state)

    def _wake_followers(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
