"""The ranks on a worker's other nodes. An actor on each node runs them as its own children."""

import asyncio
import itertools
import os
from collections import Counter
from typing import Any, NoReturn

import ray

from pdmesh.config.settings import WorkerSettings
from pdmesh.errors import RestartError, StartupError
from pdmesh.launch.ray_cluster import (
    GROUP_VARIABLE,
    OWN_VARIABLES,
    actor_in,
    join_cluster,
    node_address,
)
from pdmesh.tasks import together
from pdmesh.worker.ranks import ChildRank


class _Node:
    """The actor. It dies with the worker's first process, and its ranks with it."""

    def __init__(self) -> None:
        self._ranks: dict[int, ChildRank] = {}
        self._next_call = 0
        self._turn = asyncio.Condition()

    async def start(
        self, settings: WorkerSettings, indices: range, factory: str, environ: dict[str, str]
    ) -> None:
        os.environ.update(environ)
        here = node_address()
        own = settings.model_copy(update={"host": here, "advertise_host": here})
        for index in indices:
            rank = self._ranks[index] = ChildRank(f"{own.worker_id}/rank-{index}", own.log_format)
            await rank.start(own.log_level, factory, own, index, Counter[str]())

    async def run(self) -> None:
        await together(*(rank.run() for rank in self._ranks.values()))

    async def call(
        self, number: int, index: int, method: str, arguments: tuple[object, ...]
    ) -> Any:
        """Ray may deliver calls out of order, and a rank must begin them in order."""
        async with self._turn:
            await self._turn.wait_for(lambda: self._next_call == number)
            result = self._ranks[index].call(method, *arguments)
            self._next_call += 1
            self._turn.notify_all()
        try:
            return await result, None
        except Exception as error:  # noqa: BLE001 - raised by the caller, as itself
            return None, error


class RemoteNode:
    def __init__(self, actor: Any, indices: range) -> None:
        self._actor = actor
        self._numbers = itertools.count()
        self.ranks = [RemoteRank(self, index) for index in indices]

    def call(self, index: int, method: str, arguments: tuple[object, ...]) -> asyncio.Future[Any]:
        reply = self._actor.call.remote(next(self._numbers), index, method, arguments)

        async def outcome() -> Any:
            try:
                result, error = await reply
            except ray.exceptions.RayError:
                await asyncio.Future()  # `run` is about to end the worker.
            if error:
                raise error
            return result

        return asyncio.ensure_future(outcome())

    async def run(self) -> NoReturn:
        try:
            await self._actor.run.remote()
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or "a node of this worker was lost"
            raise RestartError(str(cause)) from None
        raise AssertionError("its ranks never return")


class RemoteRank:
    def __init__(self, node: RemoteNode, index: int) -> None:
        self._node = node
        self._index = index

    def call(self, method: str, *arguments: object) -> asyncio.Future[Any]:
        return self._node.call(self._index, method, arguments)


async def start_nodes(settings: WorkerSettings, factory: str) -> list[RemoteNode]:
    if GROUP_VARIABLE not in os.environ:
        raise StartupError("--ranks-per-node is for `pdmesh up --launcher ray`")
    await asyncio.to_thread(join_cluster, shows_logs=True)
    group, size = ray.util.get_placement_group(os.environ[GROUP_VARIABLE]), settings.ranks_on_a_node
    environ = {name: os.environ[name] for name in os.environ.get(OWN_VARIABLES, "").split()}
    nodes = []
    for number in range(1, settings.num_nodes):
        actor, indices = actor_in(group, number, _Node), range(number * size, (number + 1) * size)
        await actor.start.remote(settings, indices, factory, environ)
        nodes.append(RemoteNode(actor, indices))
    return nodes
