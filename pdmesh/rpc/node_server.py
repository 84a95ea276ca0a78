"""The first node's end of the streams to a worker's other nodes."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Mapping
from typing import NoReturn, Self

import grpc

from pdmesh.config.names import is_flag
from pdmesh.config.settings import WorkerSettings
from pdmesh.config.values import join_address
from pdmesh.errors import ExitError, RestartError, StartupError
from pdmesh.rpc import node_stream
from pdmesh.rpc.addresses import is_loopback, is_wildcard
from pdmesh.rpc.credentials import ClusterCredentials
from pdmesh.rpc.node_stream import Outbox
from pdmesh.rpc.server import RpcServer
from pdmesh.rpc.status import MAX_MESSAGE_CHARACTERS, Context
from pdmesh.tasks import together, until
from pdmesh.v1 import nodes_pb2, nodes_pb2_grpc
from pdmesh.v1.nodes_pb2 import JoinRequest, JoinResponse, RankResult

log = logging.getLogger(__name__)


class OtherNode:
    """Calls wait until the node has joined. Once it is lost they never end, as the worker does."""

    def __init__(self, node_rank: int, ranks: range, drain_requested: asyncio.Event) -> None:
        self.name = f"node {node_rank}"
        self.ranks = ranks
        self.host = ""
        """This is the node's address, once it has joined."""
        self.outbox = Outbox(JoinResponse())
        self.joined = asyncio.Event()
        self.failures: asyncio.Queue[ExitError] = asyncio.Queue()
        self._drain_requested = drain_requested
        self._call_ids = itertools.count()
        self._pending: dict[int, asyncio.Future[RankResult]] = {}

    def call(
        self, rank: int, method: str, arguments: list[bytes], in_order: bool
    ) -> asyncio.Future[RankResult]:
        """The same call on several ranks in a row is sent once."""
        calls = self.outbox.next_message().calls
        is_repeat = calls and calls[-1].method == method and calls[-1].arguments == arguments
        if not is_repeat or rank in calls[-1].ids:
            calls.add(method=method, arguments=arguments, in_order=in_order)
        call_id = next(self._call_ids)
        calls[-1].ids[rank] = call_id
        self._pending[call_id] = asyncio.Future()
        return self._pending[call_id]

    async def exchange(self, requests: AsyncIterator[JoinRequest], context: Context) -> None:
        self.joined.set()
        try:
            await until(self.outbox.send_until_exit(context.write), self._receive(requests))
        finally:
            self._lose()

    async def _receive(self, requests: AsyncIterator[JoinRequest]) -> None:
        async for request in requests:
            for result in request.results:
                future = self._pending.pop(result.id)
                if not future.cancelled():
                    future.set_result(result)
            if request.drain:
                self._drain_requested.set()
            if request.HasField("exit"):
                self.failures.put_nowait(node_stream.exit_error(self.name, request.exit))
        self._lose()

    def _lose(self) -> None:
        message = f"{self.name} has died or doesn't answer, so the whole worker stops"
        self.failures.put_nowait(RestartError(message))


class NodeServer(nodes_pb2_grpc.NodesServicer):
    """It serves within an `async with`, whose end tells the other nodes to exit in the same way.

    For a worker on one node it does nothing.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        credentials: ClusterCredentials,
        drain_requested: asyncio.Event,
    ) -> None:
        """Binds its port at once, or raises StartupError."""
        self._settings = settings
        self.nodes = [
            OtherNode(node_rank, settings.ranks_of_node(node_rank), drain_requested)
            for node_rank in range(1, settings.num_nodes)
        ]
        if self.nodes:
            self._shared = node_stream.shared_facts(settings)
            host, port = _listening_address(settings)
            self._rpc = RpcServer.for_cluster(
                host, port, credentials, node_stream.OPTIONS, "--dist-init-addr"
            )
            nodes_pb2_grpc.add_NodesServicer_to_server(self, self._rpc.server)

    async def __aenter__(self) -> Self:
        if self.nodes:
            await self._rpc.start(nodes_pb2.DESCRIPTOR)
            log.info("waiting for the other nodes on port %d", self._rpc.port)
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        for node in self.nodes:
            node.outbox.next_message().exit.CopyFrom(node_stream.describe_exit(error))
        if self.nodes:
            await self._rpc.stop(node_stream.LAST_MESSAGE_S)

    def announce_loaded(self) -> None:
        for node in self.nodes:
            node.outbox.next_message().loaded = True

    async def watch(self) -> None:
        """Raises ExitError when a node fails, or doesn't join in time."""
        await together(*map(self._watch, self.nodes))

    async def _watch(self, node: OtherNode) -> NoReturn:
        settings = self._settings
        try:
            await asyncio.wait_for(node.joined.wait(), settings.join_timeout_s)
        except TimeoutError:
            raise RestartError(
                f"{node.name} hasn't joined at {join_address(*settings.first_node)} in "
                f"{settings.join_timeout_s:g} s (join_timeout_s); see that node's log"
            ) from None
        raise await node.failures.get()

    async def Join(  # type: ignore[override]
        self, requests: AsyncIterator[JoinRequest], context: Context
    ) -> None:
        hello = (await anext(requests, JoinRequest())).hello
        mismatch = _mismatch(self._shared, hello.shared)
        if not 0 < hello.node_rank <= len(self.nodes):
            mismatch = mismatch or f"--node-rank must be from 1 to {len(self.nodes)}"
        if mismatch:
            log.warning("refusing node %d: %s", hello.node_rank, mismatch)
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, mismatch)
        node = self.nodes[hello.node_rank - 1]
        if node.joined.is_set():
            message = f"{node.name} has already joined, from {node.host}; see --node-rank"
            await context.abort(grpc.StatusCode.ALREADY_EXISTS, message)
        log.info("%s has joined, from %s", node.name, hello.host)
        node.host = hello.host
        await node.exchange(requests, context)


def _listening_address(settings: WorkerSettings) -> tuple[str, int]:
    host, port = settings.first_node
    if is_loopback(settings.host) and not is_loopback(host):
        raise StartupError(
            f"the other nodes will dial {host}, and this one listens only on {settings.host}; "
            "set --host"
        )
    return settings.host if is_wildcard(settings.host) else host, port


def _mismatch(first: Mapping[str, str], other: Mapping[str, str]) -> str:
    """Another release or role has other settings, so then only that difference is named."""
    names = [name for name in first if first[name] != other.get(name)]
    names = [name for name in names if not is_flag(name)] or names
    differences = (
        f"{name} is {first[name]} on node 0 and {other.get(name)} on this node" for name in names
    )
    return "; ".join(differences)[:MAX_MESSAGE_CHARACTERS]
