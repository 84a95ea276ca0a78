"""What the gateway that `up` started may ask of its supervisor.

They exchange lines of JSON on a socket that only the two have, so nothing needs a token. gRPC isn't
used, since a process with gRPC's threads can't safely start children.
"""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from pdmesh.config.settings import Settings
from pdmesh.errors import Code, ExitError, RequestError
from pdmesh.launch.child import Child

CONTROL_FD = "PDMESH_SUPERVISOR_CONTROL_FD"
MAX_LINE_BYTES = 1 << 24


class Command(BaseModel):
    action: Literal["list", "add", "remove", "down"]
    model: str = ""
    role: str = ""
    """`add` starts one worker of this model and role."""
    worker_id: str = ""
    """`remove` drains this worker."""


class SupervisedWorker(BaseModel):
    id: str
    model: str
    role: str
    num_restarts: int
    is_leaving: bool


class Reply(BaseModel):
    error: str = ""
    workers: list[SupervisedWorker] = []
    """The workers that the supervisor keeps after the command, oldest first."""
    revisions: dict[str, str] = {}
    """For each model, the `revision` that an added worker has."""


Obey = Callable[[Command], Awaitable[Reply]]


class GatewayChild(Child):
    """Each start of the gateway gets a new socket, so no reply reaches the wrong process."""

    def __init__(
        self, settings: Settings, environment: Mapping[str, str], log_file: Path | None, obey: Obey
    ) -> None:
        super().__init__("gateway", settings, environment, log_file)
        self._obey = obey
        self._serving: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        ours, theirs = socket.socketpair()
        self.environment = {**self.environment, CONTROL_FD: str(theirs.fileno())}
        self.inherited_descriptors = [theirs.fileno()]
        with theirs:
            await super().start()
        serving = asyncio.create_task(self._serve(ours))
        self._serving.add(serving)
        serving.add_done_callback(self._serving.remove)

    async def _serve(self, connection: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=connection)
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            async for line in reader:
                try:
                    reply = await self._obey(Command.model_validate_json(line))
                except (ExitError, OSError) as error:
                    reply = Reply(error=str(error))
                writer.write(reply.model_dump_json().encode() + b"\n")


class SupervisorClient:
    """The gateway's end. A call must not be cancelled, or the next would read its reply."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._turn = asyncio.Lock()

    @classmethod
    async def of(cls, environ: Mapping[str, str]) -> Self | None:
        """Returns None unless `up` started this process."""
        if CONTROL_FD not in environ:
            return None
        connection = socket.socket(fileno=int(environ[CONTROL_FD]))
        return cls(*await asyncio.open_connection(sock=connection, limit=MAX_LINE_BYTES))

    async def ask(self, command: Command) -> Reply:
        async with self._turn:
            self._writer.write(command.model_dump_json().encode() + b"\n")
            reply = Reply.model_validate_json(await self._reader.readline())
        if reply.error:
            raise RequestError(Code.INVALID, reply.error)
        return reply

    async def workers(self) -> list[SupervisedWorker]:
        return (await self.ask(Command(action="list"))).workers
