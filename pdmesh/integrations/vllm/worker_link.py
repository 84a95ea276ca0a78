"""The scheduler's end of its socket to the worker."""

import queue
import socket
import time
from typing import NoReturn

from pdmesh.integrations.vllm.messages import Command, Hello, Report
from pdmesh.rpc.rank_socket import frame, read_frame

EMPTY_STEPS_BEFORE_SLEEP = 3
"""After this many empty steps, no earlier step is still on the ranks."""
AWAKE_S = 0.03
"""A command comes just before its request or abort, which vLLM takes only between steps."""
SLEEP_S = 0.05
"""The longest that a request of one of vLLM's own clients waits for the scheduler to wake."""


class WorkerLink:
    def __init__(self, hello: Hello) -> None:
        self._hello = hello
        self._worker: socket.socket | None = None
        self._commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._num_empty_steps = 0
        self._awake_until = 0.0

    def serve(self, worker: socket.socket) -> NoReturn:
        """Runs on a thread of its own. Everything else runs on the scheduler's."""
        worker.sendall(frame(self._hello))
        self._worker = worker
        incoming = worker.makefile("rb")
        while True:
            self._commands.put(read_frame(incoming))

    def send(self, report: Report) -> None:
        if self._worker:
            self._worker.sendall(frame(report))

    def take_commands(self) -> list[Command]:
        return self._noting([self._commands.get() for _ in range(self._commands.qsize())])

    def sleep_if_idle(self, is_empty_step: bool) -> list[Command]:
        """Returns the command that ended the sleep, if one did.

        While blocks are withheld, vLLM takes an empty step every millisecond. That costs over a
        third of a core, which the other side of the handoff may need.
        """
        self._num_empty_steps = self._num_empty_steps + 1 if is_empty_step else 0
        if self._num_empty_steps <= EMPTY_STEPS_BEFORE_SLEEP:
            return []
        if time.monotonic() < self._awake_until:
            return []
        return self.wait_for_command(SLEEP_S)

    def wait_for_command(self, timeout_s: float) -> list[Command]:
        try:
            return self._noting([self._commands.get(timeout=timeout_s)])
        except queue.Empty:
            return []

    def _noting(self, commands: list[Command]) -> list[Command]:
        if commands:
            self._awake_until = time.monotonic() + AWAKE_S
        return commands
