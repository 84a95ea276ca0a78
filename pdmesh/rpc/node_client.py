"""Another node's end of the stream to its worker's first node."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Any, Self, cast

import grpc

from pdmesh.config.settings import WorkerSettings
from pdmesh.config.values import join_address
from pdmesh.errors import RestartError, StartupError
from pdmesh.rpc import node_stream
from pdmesh.rpc.addresses import address_facing
from pdmesh.rpc.credentials import ClusterCredentials
from pdmesh.rpc.node_stream import Outbox
from pdmesh.tasks import until
from pdmesh.v1.nodes_pb2 import JoinRequest, JoinResponse, NodeHello, RankCalls, RankResult
from pdmesh.v1.nodes_pb2_grpc import NodesStub

log = logging.getLogger(__name__)

RETRY_S = 0.5
FINAL_REFUSALS = (
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.UNIMPLEMENTED,
)

Stream = grpc.aio.StreamStreamCall[JoinRequest, JoinResponse]
StartCalls = Callable[[RankCalls, Callable[[RankResult], None]], None]
"""It starts the calls on this node's ranks, and gives each result to the callback."""


class NodeClient:
    """It joins within an `async with`, whose end tells the first node why this node exits."""

    def __init__(
        self, settings: WorkerSettings, credentials: ClusterCredentials, start_calls: StartCalls
    ) -> None:
        self._settings = settings
        self._credentials = credentials
        self._start_calls = start_calls
        self._address = join_address(*settings.first_node)
        self._shared = node_stream.shared_facts(settings)
        self._outbox = Outbox(JoinRequest())
        self._last_obstacle = ""
        self._has_joined = False
        self.loaded = asyncio.Event()

    async def __aenter__(self) -> Self:
        # To cancel a read is to cancel the stream, which must outlive `run` to carry the exit.
        self._exchange = asyncio.create_task(self._join_and_exchange())
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        reason = node_stream.describe_exit(error)
        if not reason.code:
            reason = node_stream.describe_exit(RestartError("it was interrupted"))
        self._outbox.next_message().exit.CopyFrom(reason)
        if self._has_joined:
            await asyncio.wait([self._exchange], timeout=node_stream.LAST_MESSAGE_S)
        self._exchange.cancel()
        await asyncio.gather(self._exchange, return_exceptions=True)

    async def run(self) -> None:
        """Returns when the worker has drained. Raises ExitError if it ends in any other way."""
        await asyncio.wait([self._exchange])
        if not self._exchange.cancelled():
            self._exchange.result()

    def drain(self) -> None:
        """The worker's last requests need this node's ranks, so the whole worker drains."""
        if self._has_joined:
            self._outbox.next_message().drain = True
        else:
            self._exchange.cancel()

    async def _join_and_exchange(self) -> None:
        async with self._credentials.channel(self._address, options=node_stream.OPTIONS) as channel:
            stream, first_response = await self._join(NodesStub(channel))
            self._has_joined = True
            log.info("joined the first node at %s", self._address)
            await until(self._receive(stream, first_response), self._send(stream))

    async def _join(self, stub: NodesStub) -> tuple[Stream, JoinResponse]:
        """The nodes may start in any order, and the first node's name may not resolve yet."""
        timeout_s = self._settings.join_timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                while not (joined := await self._try_to_join(stub)):
                    await asyncio.sleep(RETRY_S)
        except TimeoutError:
            raise RestartError(
                f"can't join the first node at {self._address} in {timeout_s:g} s "
                f"(join_timeout_s): {self._last_obstacle or 'it does not answer'}"
            ) from None
        return joined

    async def _try_to_join(self, stub: NodesStub) -> tuple[Stream, JoinResponse] | None:
        settings = self._settings
        try:
            host = await asyncio.to_thread(address_facing, *settings.first_node)
            hello = NodeHello(node_rank=settings.node_rank, host=host, shared=self._shared)
            stream: Stream = cast(Any, stub).Join()  # The stub's types lack this form.
            await _write(stream, JoinRequest(hello=hello))
            response = await stream.read()
            if isinstance(response, JoinResponse):
                return stream, response
            obstacle = "it is stopping"
        except OSError as error:
            obstacle = str(error)
        except grpc.aio.AioRpcError as error:
            obstacle = str(error.details())
            if error.code() in FINAL_REFUSALS:
                raise StartupError(f"{self._address} refuses this node: {obstacle}") from None
        if obstacle != self._last_obstacle:
            log.info("waiting for the first node at %s: %s", self._address, obstacle)
        self._last_obstacle = obstacle
        return None

    async def _send(self, stream: Stream) -> None:
        await self._outbox.send_until_exit(lambda request: _write(stream, request))

    async def _receive(self, stream: Stream, response: object) -> None:
        while isinstance(response, JoinResponse):
            if response.HasField("exit"):
                if response.exit.code:
                    raise node_stream.exit_error("node 0", response.exit)
                return
            for calls in response.calls:
                self._start_calls(calls, self._reply)
            if response.loaded:
                self.loaded.set()
            try:
                response = await stream.read()
            except grpc.aio.AioRpcError:
                break
        raise RestartError("node 0 has died or doesn't answer, so the whole worker stops")

    def _reply(self, result: RankResult) -> None:
        self._outbox.next_message().results.append(result)


async def _write(stream: Stream, request: JoinRequest) -> None:
    """A write fails once the stream has ended, and it is the next read that says why."""
    with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
        await stream.write(request)
