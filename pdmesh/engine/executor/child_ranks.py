"""Ranks in child processes. A child is reached through a socket pair that no other process has."""

import asyncio
import faulthandler
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import NoReturn

from pdmesh.errors import ExitError
from pdmesh.rpc.rank_socket import SocketRank, frame, read_frame, serve_calls
from pdmesh.rpc.ranks import Arguments, Target_co
from pdmesh.runtime.disk import explaining_full_disk
from pdmesh.runtime.signals import die_with_parent, sigint_blocked
from pdmesh.telemetry.logs import configure_logs, flush_logs


class ChildRank(SocketRank[Target_co]):
    """An object in a process that dies with this one."""

    def __init__(self, name: str, log_level: str, log_format: str = "text") -> None:
        super().__init__(name)
        self._log_settings = log_level, log_format

    async def start(
        self, factory: Callable[[*Arguments], Target_co], *arguments: *Arguments
    ) -> None:
        """Starts the process, which makes its object by calling `factory`. Call `run` next."""
        ours, theirs = socket.socketpair()
        flags = self.name, str(theirs.fileno()), str(os.getpid())
        with theirs, sigint_blocked():  # uvloop's own way to start a process would unblock it.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *flags],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self.processes = {self._process.pid: self.name}
        self.reader, self.writer = await asyncio.open_connection(sock=ours)
        self.writer.write(frame(self._log_settings))
        self.writer.write(frame((factory, arguments)))

    async def run(self) -> NoReturn:
        """Delivers results for as long as the process lives. Cancelling this ends the process."""
        try:
            await super().run()
        finally:
            self.writer.close()
            self._process.kill()
            await asyncio.to_thread(self._process.wait)


def _serve(name: str, parent: socket.socket, parent_pid: int) -> NoReturn:
    """The child process's main function."""
    die_with_parent()
    if os.getppid() != parent_pid:
        os._exit(0)  # The parent went before the kernel was asked to watch it.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)  # The parent decides when to stop.
    faulthandler.enable()
    incoming = parent.makefile("rb")
    try:
        configure_logs(name, *read_frame(incoming))
        factory, arguments = read_frame(incoming)
        with explaining_full_disk():
            serve_calls(factory(*arguments), parent, incoming)
    except ConnectionError:
        exit_code = 0  # The parent has gone.
    except ExitError as error:
        logging.getLogger("pdmesh").error("%s", error)
        exit_code = error.exit_code
    except Exception:
        logging.getLogger("pdmesh").exception("stopped by an error")
        exit_code = 1
    flush_logs()
    os._exit(exit_code)


if __name__ == "__main__":
    _serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])), int(sys.argv[3]))
