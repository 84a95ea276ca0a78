"""Gives each worker to the router of the model that it serves."""

from collections.abc import Sequence

from pdmesh.membership.registry import RemoteWorker

from .router import Router
from .workers import WorkerState


class WorkerDispatch:
    """A worker of no served model goes to every router, since any may be missing that worker.

    No router uses such a worker, and each names it when it has no other.
    """

    def __init__(self, routers: Sequence[Router]) -> None:
        self._routers = routers
        self._by_name = {router.model_name: [router] for router in routers}
        self._by_incarnation: dict[str, Sequence[Router]] = {}

    def on_worker(self, incarnation: str, remote: RemoteWorker | None) -> None:
        """The worker registry calls this at each change. None means that the worker is gone."""
        if remote is None:
            routers = self._by_incarnation.pop(incarnation)
        else:
            named = self._by_name.get(remote.record.info.served_model_name, self._routers)
            routers = self._by_incarnation.setdefault(incarnation, named)
        for router in routers:
            router.on_worker(incarnation, remote)

    def workers(self) -> list[WorkerState]:
        """Returns every known worker once, usable or not."""
        return [routers[0].workers[each] for each, routers in self._by_incarnation.items()]
