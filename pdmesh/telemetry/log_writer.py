"""Writes a process's output from a thread, so that a reader that has stopped holds up nothing."""

import atexit
import contextlib
import io
import os
import select
import stat
import threading
import time
from collections import deque
from collections.abc import Callable

MAX_QUEUED_BYTES = 1 << 20
FLUSH_TIMEOUT_S = 1.0
"""At exit, the last lines have this long to be written."""
WAIT_ALLOWANCE_S = 0.1
WAIT_PERIOD_S = 10.0
"""Callers wait for their lines for at most `WAIT_ALLOWANCE_S` in each such period."""


class LogWriter(io.TextIOBase):
    """Past `MAX_QUEUED_BYTES` it drops the oldest lines, and says so once it can write again.

    While the log keeps up, `write` returns only when its text is out. So a crash loses no line.
    """

    def __init__(self, descriptor: int) -> None:
        self.describe_loss: Callable[[int], str] = "{} lines were dropped\n".format
        self._descriptor = descriptor
        self._changed = threading.Condition()
        self._queue: deque[bytes] = deque()
        self._num_queued_bytes = 0
        self._num_lost_lines = 0
        self._is_idle = True
        self._period_end = 0.0
        self._allowance_s = 0.0
        threading.Thread(target=self._write_queue, name="log", daemon=True).start()
        atexit.register(self.drain)

    def write(self, text: str) -> int:
        data = text.encode(errors="backslashreplace")
        with self._changed:
            while self._queue and self._num_queued_bytes + len(data) > MAX_QUEUED_BYTES:
                self._num_lost_lines += self._take_oldest().count(b"\n")
            self._queue.append(data)
            self._num_queued_bytes += len(data)
            if self._is_idle:
                self._is_idle = False
                self._changed.notify_all()
                self._wait_within_allowance()
        return len(text)

    def drain(self, timeout_s: float = FLUSH_TIMEOUT_S) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_idle, timeout_s)

    def _wait_within_allowance(self) -> None:
        started = time.monotonic()
        if started >= self._period_end:
            self._period_end = started + WAIT_PERIOD_S
            self._allowance_s = WAIT_ALLOWANCE_S
        if self._allowance_s > 0:
            self.drain(self._allowance_s)
            self._allowance_s -= time.monotonic() - started

    def _take_oldest(self) -> bytes:
        data = self._queue.popleft()
        self._num_queued_bytes -= len(data)
        return data

    def _write_queue(self) -> None:
        while True:
            with self._changed:
                while not self._queue:
                    self._is_idle = True
                    self._changed.notify_all()
                    self._changed.wait()
                data = self._take_oldest()
                num_lost = self._num_lost_lines
                self._num_lost_lines = 0
            notice = self.describe_loss(num_lost).encode() if num_lost else b""
            try:
                self._write_all(notice + data)
            except OSError:  # The disk is full, or the reader has gone.
                with self._changed:
                    self._num_lost_lines += num_lost + data.count(b"\n")

    def _write_all(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])


def make_pipe_nonblocking(descriptor: int) -> None:
    """Makes writes to a full pipe fail instead of wait, here and in this process's children.

    That is for native libraries, vLLM and faulthandler, which use no `LogWriter`. The pipe is
    opened anew, because other programs share the flags of an inherited descriptor.
    """
    with contextlib.suppress(OSError):
        if stat.S_ISFIFO(os.fstat(descriptor).st_mode):
            reopened = os.open(f"/proc/self/fd/{descriptor}", os.O_WRONLY | os.O_NONBLOCK)
            os.dup2(reopened, descriptor)
            os.close(reopened)
