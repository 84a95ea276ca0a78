"""The ranks on a worker's other nodes. A Ray actor on each node runs them as its own children."""

import asyncio
import itertools
import os
from typing import Any, NoReturn

import ray

from pdmesh.config.settings import WorkerSettings
from pdmesh.engine.executor.child_ranks import ChildRank
from pdmesh.engine.executor.rank_worker import RankWorker
from pdmesh.errors import RestartError, StartupError
from pdmesh.launch.ray_cluster import (
    GROUP_VARIABLE,
    OWN_VARIABLES,
    actor_in,
    join_cluster,
    node_address,
)
from pdmesh.rpc.ranks import Rank, RankCall
from pdmesh.runtime.watchdog import RANK_CHECK_INTERVAL_S
from pdmesh.tasks import together

SILENT_AFTER_CHECKS = 8
"""A node gets longer than a stopped rank does, since a busy one is merely slow to answer."""


class _NodeActor:
    """It dies with the worker's first process, and its ranks die with it."""

    def __init__(self) -> None:
        self._ranks: dict[int, ChildRank[RankWorker]] = {}
        self._next_call_id = 0
        self._turn = asyncio.Condition()

    async def start(
        self, settings: WorkerSettings, indices: range, environ: dict[str, str]
    ) -> None:
        os.environ.update(environ)
        host = node_address()
        settings = settings.model_copy(update={"host": host, "advertise_host": host})
        for index in indices:
            name = f"{settings.worker_id}/rank-{index}"
            self._ranks[index] = ChildRank(name, settings.log_level, settings.log_format)
            await self._ranks[index].start(RankWorker, settings, index)

    async def run(self) -> None:
        await together(*(rank.run() for rank in self._ranks.values()))

    async def ping(self) -> None:
        """The actor runs no step, so it answers however busy its ranks are."""

    async def call(self, call_id: int, index: int, call: RankCall) -> tuple[Any, Exception | None]:
        """Returns the call's result and its error, which Ray would otherwise wrap in its own.

        Ray may deliver calls out of order, so each waits until those before it have begun.
        """
        async with self._turn:
            await self._turn.wait_for(lambda: self._next_call_id == call_id)
            result = self._ranks[index].submit(call)
            self._next_call_id += 1
            self._turn.notify_all()
        try:
            return await result, None
        except Exception as error:  # noqa: BLE001 - the caller raises it
            return None, error


class RemoteNode:
    def __init__(self, name: str, actor: Any, indices: range) -> None:
        self._name = name
        self._actor = actor
        self._call_ids = itertools.count()
        self.ranks = [RemoteRank(self, index) for index in indices]

    def submit(self, index: int, call: RankCall) -> asyncio.Future[Any]:
        reply = self._actor.call.remote(next(self._call_ids), index, call)

        async def unwrap() -> Any:
            try:
                result, error = await reply
            except ray.exceptions.RayError:
                await asyncio.Future()  # `run` is about to end the worker.
            if error:
                raise error
            return result

        return asyncio.ensure_future(unwrap())

    async def run(self) -> NoReturn:
        """Raises RestartError when the node or any of its ranks is lost or frozen."""
        try:
            await together(self._run_ranks(), self._watch_actor())
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or "a node of this worker was lost"
            raise RestartError(str(cause)) from None
        raise AssertionError("a node's ranks run until they fail")

    async def _run_ranks(self) -> None:
        await self._actor.run.remote()

    async def _watch_actor(self) -> NoReturn:
        """The actor watches its ranks, but Ray is slow to notice a frozen actor or node.

        Checks are counted and not seconds, so that a worker that was suspended blames no node.
        """
        while True:
            answer = self._actor.ping.remote().future()
            for _ in range(SILENT_AFTER_CHECKS):
                await asyncio.sleep(RANK_CHECK_INTERVAL_S)
                if answer.done():
                    break
            else:
                raise RestartError(f"{self._name} doesn't answer, so the whole worker stops")


class RemoteRank(Rank[RankWorker]):
    def __init__(self, node: RemoteNode, index: int) -> None:
        self._node = node
        self._index = index

    def submit(self, call: RankCall) -> asyncio.Future[Any]:
        return self._node.submit(self._index, call)


async def start_nodes(settings: WorkerSettings) -> list[RemoteNode]:
    """Starts the ranks on every node of the worker's placement group but the first."""
    if GROUP_VARIABLE not in os.environ:
        raise StartupError("--ranks-per-node is for `pdmesh up --launcher ray`")
    await asyncio.to_thread(join_cluster, shows_logs=True)
    group = ray.util.get_placement_group(os.environ[GROUP_VARIABLE])
    environ = {name: os.environ[name] for name in os.environ.get(OWN_VARIABLES, "").split()}
    nodes = []
    for node in range(1, settings.num_nodes):
        actor = actor_in(group, node, _NodeActor)
        indices = range(node * settings.ranks_on_a_node, (node + 1) * settings.ranks_on_a_node)
        await actor.start.remote(settings, indices, environ)
        name = f"the node of {settings.worker_id}/rank-{indices[0]}"
        nodes.append(RemoteNode(name, actor, indices))
    return nodes
