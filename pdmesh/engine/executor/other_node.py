"""Runs the ranks of any node of a worker but the first, which makes all the calls on them."""

import asyncio
import logging
from collections import Counter
from functools import partial

from pdmesh.config.settings import WorkerSettings
from pdmesh.engine.executor.node_calls import start_calls
from pdmesh.engine.executor.node_ranks import NodeRanks
from pdmesh.engine.executor.other_node_rank import OtherNodeRank
from pdmesh.kv_transfer.transport.base import TransportConfig
from pdmesh.rpc.node_client import NodeClient
from pdmesh.rpc.server import RpcServer
from pdmesh.tasks import until

log = logging.getLogger(__name__)


async def serve_ranks(
    settings: WorkerSettings,
    config: TransportConfig,
    fallbacks: Counter[str],
    drain_requested: asyncio.Event,
) -> None:
    """Returns once the worker has drained. The node's own port answers only health checks."""
    credentials = config.network.credentials
    ranks = NodeRanks(settings, partial(OtherNodeRank, config=config))
    ranks.first.fallbacks.update(fallbacks)  # The first node collects them from the ranks.
    await ranks.start()
    health = RpcServer.for_cluster(settings.host, settings.port, credentials)
    await health.start(serving=False)
    client = NodeClient(settings, credentials, partial(start_calls, ranks.by_index))
    async with client:
        await until(
            client.run(),
            ranks.run(),
            _drain_when_asked(client, drain_requested),
            _report_health(client, health),
        )


async def _drain_when_asked(client: NodeClient, drain_requested: asyncio.Event) -> None:
    await drain_requested.wait()
    client.drain()


async def _report_health(client: NodeClient, health: RpcServer) -> None:
    await client.loaded.wait()
    await health.set_serving(True)
    log.info("ready on port %d, as a node of its worker", health.port)
