"""The stream between a worker's nodes, over real gRPC, with ranks that hold no model."""

import asyncio
import contextlib
import pickle
import re
from functools import partial
from types import SimpleNamespace

import pytest
import trustme

from pdmesh.config.settings import DecodeSettings, PrefillSettings
from pdmesh.engine.executor.node_calls import RemoteRank, start_calls
from pdmesh.errors import ExitError, RestartError, StartupError
from pdmesh.kv.geometry import Geometry, KvDtype, Layout
from pdmesh.kv_transfer.agent_client import AgentClient
from pdmesh.kv_transfer.plan.pool_plan import Chunk, PoolPlan
from pdmesh.kv_transfer.transport.base import TransportError
from pdmesh.rpc import node_stream
from pdmesh.rpc.credentials import ClusterCredentials
from pdmesh.rpc.node_client import NodeClient
from pdmesh.rpc.node_server import NodeServer
from pdmesh.rpc.ranks import LocalRank
from pdmesh.rpc.tls import Tls
from tests.support.ports import free_port
from tests.support.scheduling import FULL
from tests.support.shared import ROOT

TOKEN = ClusterCredentials("secret")
GEOMETRIES = (Geometry(4, Layout.NHD, KvDtype.FLOAT32, (FULL,)),)


class Nodes:
    """Makes the ends of one worker with four ranks, of which node 1 has ranks 2 and 3."""

    def __init__(self):
        address = f"127.0.0.1:{free_port()}"
        self._shared = {"tensor_parallel_size": 4, "nnodes": 2, "dist_init_addr": address}
        self.drain_requested = asyncio.Event()
        self.received = []

    def server(self, credentials=TOKEN, **settings):
        settings = DecodeSettings(**self._shared | settings)
        return NodeServer(settings, credentials, self.drain_requested)

    def client(self, credentials=TOKEN, kind=DecodeSettings, agent=None, **settings):
        ranks = {index: LocalRank(SimpleNamespace(agent=agent)) for index in (2, 3)}

        def start(calls, reply):
            self.received.append(calls)
            start_calls(ranks, calls, reply)

        return NodeClient(kind(**self._shared | {"node_rank": 1} | settings), credentials, start)


@pytest.fixture
def nodes():
    return Nodes()


async def run(client):
    async with client:
        await client.run()


@contextlib.asynccontextmanager
async def joined(server, client):
    """Yields the client's task."""
    task = asyncio.create_task(run(client))
    async with server:
        await asyncio.wait_for(server.nodes[0].joined.wait(), 10)
        yield task


async def test_a_call_reaches_another_nodes_ranks_once_and_without_a_pickle(nodes, monkeypatch):
    for name in ("dumps", "loads", "Pickler", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    packed = []

    def prepare(pool_plan, chunk):
        packed.append((pool_plan, chunk))
        return {pool_plan.routes[0]: 77}

    plan = PoolPlan(GEOMETRIES, GEOMETRIES, checksums=True)
    chunk = Chunk(0, 0, 8, [5, 6], [1, 2], checksums=[])
    server = nodes.server()
    async with joined(server, nodes.client(agent=SimpleNamespace(prepare=prepare))) as task:
        agents = [AgentClient(RemoteRank(server.nodes[0], index)) for index in (2, 3)]
        results = await asyncio.gather(*(agent.prepare(plan, chunk) for agent in agents))
    await task
    assert results == [{plan.routes[0]: 77}] * 2
    assert packed == [(plan, chunk)] * 2
    assert len(nodes.received) == 1


async def test_a_ranks_error_keeps_its_type_if_callers_act_on_it(nodes):
    def fail(*_):
        raise errors.pop(0)

    errors = [TransportError("the link is closed"), KeyError("gone")]
    agent = SimpleNamespace(_pages=SimpleNamespace(prefault=fail))
    server = nodes.server()
    async with joined(server, nodes.client(agent=agent)) as task:
        prefault = partial(AgentClient(RemoteRank(server.nodes[0], 2)).prefault, 0, 0, 1)
        with pytest.raises(TransportError, match="on node 1, the link is closed"):
            await prefault()
        with pytest.raises(RuntimeError, match="on node 1, KeyError: 'gone'"):
            await prefault()
    await task


@pytest.mark.parametrize(
    ("method", "arguments", "reason"),
    [
        ("RankWorker.load", [], "no rank offers 'RankWorker.load'"),
        ("TransferAgent.disconnect", [b"7"], "expected str, and found int"),
    ],
)
async def test_a_call_that_the_table_does_not_describe_is_refused(nodes, method, arguments, reason):
    server = nodes.server()
    async with joined(server, nodes.client()) as task:
        result = await server.nodes[0].call(2, method, arguments, in_order=False)
    await task
    assert reason in result.error_message


def test_no_rank_uses_the_collectives_that_pickle():
    pickling = re.compile(r"\b(all_gather|gather|broadcast|scatter|send|recv)_object")
    assert pickling.search("distributed.broadcast_object_list(objects)")
    assert [
        file for file in (ROOT / "pdmesh").rglob("*.py") if pickling.search(file.read_text())
    ] == []


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ({"credentials": ClusterCredentials("guess")}, "the cluster token is missing or wrong"),
        ({"credentials": ClusterCredentials()}, "the cluster token is missing or wrong"),
        ({"page_size": 32}, "--page-size is 16 on node 0 and 32 on this node$"),
        ({"nnodes": 4}, "--nnodes is 2 on node 0 and 4 on this node$"),
        ({"kind": PrefillSettings}, "the role is decode on node 0 and prefill on this node$"),
    ],
)
async def test_a_node_that_differs_is_refused_and_the_right_one_still_joins(nodes, other, reason):
    async with nodes.server() as server:
        with pytest.raises(StartupError, match=f"refuses this node: {reason}"):
            await run(nodes.client(**other))
        own = {"nnodes": None, "ranks_per_node": 2, "num_threads": 3, "worker_id": "other"}
        task = asyncio.create_task(run(nodes.client(**own)))
        await server.nodes[0].joined.wait()
    await task


async def test_a_node_of_another_release_is_told_so_and_not_of_its_settings(nodes, monkeypatch):
    async with nodes.server():
        monkeypatch.setattr(node_stream, "RANK_PACKAGES", ("rpc",))
        with pytest.raises(StartupError, match=r"pdmesh's release is .* on this node$") as refusal:
            await run(nodes.client(page_size=32))
    assert "page-size" not in str(refusal.value)


def mutual_tls():
    authority = trustme.CA()
    leaf = authority.issue_cert("pdmesh")
    pems = leaf.cert_chain_pems[0], leaf.private_key_pem, authority.cert_pem
    return ClusterCredentials("secret", Tls(*(pem.bytes() for pem in pems)), "pdmesh")


async def test_with_tls_only_a_node_with_the_meshs_certificate_joins(nodes):
    credentials = mutual_tls()
    async with nodes.server(credentials) as server:
        with pytest.raises(RestartError, match=r"can't join .* \(join_timeout_s\): .*handshake"):
            await run(nodes.client(mutual_tls(), join_timeout_s=0.3))
        task = asyncio.create_task(run(nodes.client(credentials)))
        await server.nodes[0].joined.wait()
    await task


async def test_a_second_node_of_the_same_rank_is_kept_out(nodes):
    async with joined(nodes.server(), nodes.client()) as task:
        with pytest.raises(RestartError, match="node 1 has already joined"):
            await run(nodes.client(join_timeout_s=0.3))
    await task


async def test_the_first_node_names_a_node_that_never_joins(nodes):
    async with nodes.server(join_timeout_s=0.05) as server:
        with pytest.raises(RestartError, match="node 1 hasn't joined"):
            await server.watch()


async def test_another_node_exits_with_the_first_nodes_code_and_reason(nodes):
    with contextlib.suppress(StartupError):
        async with joined(nodes.server(), nodes.client()) as task:
            raise StartupError("the model doesn't fit")
    with pytest.raises(ExitError, match="node 0 has stopped: the model doesn't fit") as ended:
        await task
    assert ended.value.exit_code == StartupError.exit_code


async def test_another_nodes_sigterm_drains_the_whole_worker(nodes):
    server = nodes.server()
    client = nodes.client()
    async with joined(server, client) as task:
        server.announce_loaded()
        await client.loaded.wait()
        client.drain()
        await nodes.drain_requested.wait()
        assert not task.done()
    await task


def test_a_first_node_on_loopback_refuses_an_address_that_others_would_dial(nodes):
    with pytest.raises(StartupError, match=r"listens only on 127\.0\.0\.1; set --host"):
        nodes.server(dist_init_addr="192.0.2.1:5000")
