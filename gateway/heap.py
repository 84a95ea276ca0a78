"""Gives the memory of large requests back to the system, which glibc would else keep for good."""

import asyncio
import ctypes
import platform

QUIET_S = 2.0
"""While large requests keep coming, their memory is about to be used again."""


class HeapTrimmer:
    def __init__(self) -> None:
        self._timer: asyncio.TimerHandle | None = None

    def on_freed(self) -> None:
        loop = asyncio.get_running_loop()
        if self._timer:
            self._timer.cancel()
        self._timer = loop.call_later(QUIET_S, loop.run_in_executor, None, _trim)


def _trim() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
