"""Ranks in child processes. A child is reached through a socket pair that no other process has."""

import asyncio
import contextlib
import faulthandler
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import NoReturn

from pdmesh.errors import ExitError
from pdmesh.rpc.rank_socket import SocketRank, frame, read_frame, serve_calls
from pdmesh.rpc.ranks import Arguments, Target_co
from pdmesh.telemetry.logs import configure_logs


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
        with theirs:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", __name__, self.name, str(theirs.fileno())),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self.reader, self.writer = await asyncio.open_connection(sock=ours)
        self.writer.write(frame(self._log_settings))
        self.writer.write(frame((factory, arguments)))

    async def run(self) -> NoReturn:
        """Delivers results for as long as the process lives. Cancelling this ends the process."""
        try:
            await super().run()
        finally:
            self.writer.close()
            if self._process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    self._process.kill()
            await self._process.wait()


def _serve(name: str, parent: socket.socket) -> NoReturn:
    """The child process's main function."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)  # The parent decides when to stop.
    faulthandler.enable()
    incoming = parent.makefile("rb")
    try:
        configure_logs(name, *read_frame(incoming))
        factory, arguments = read_frame(incoming)
        serve_calls(factory(*arguments), parent, incoming)
    except ConnectionError:
        os._exit(0)  # The parent has gone.
    except ExitError as error:
        logging.getLogger("pdmesh").error("%s", error)
        os._exit(error.exit_code)
    except Exception:
        logging.getLogger("pdmesh").exception("stopped by an error")
        os._exit(1)


if __name__ == "__main__":
    _serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
