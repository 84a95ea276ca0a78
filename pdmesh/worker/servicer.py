"""The `Worker` gRPC service, which every worker has, whatever its role."""

from collections.abc import Callable, Sequence

from pdmesh.engine.interface import Replica
from pdmesh.errors import RequestError
from pdmesh.rpc.status import Context, abort
from pdmesh.tasks import until
from pdmesh.v1 import worker_pb2 as pb
from pdmesh.v1 import worker_pb2_grpc
from pdmesh.worker.kv_events import KvEventPublisher
from pdmesh.worker.lifecycle import Lifecycle, Switch


class WorkerServicer(worker_pb2_grpc.WorkerServicer):
    def __init__(
        self,
        lifecycle: Lifecycle,
        replicas: Sequence[Replica],
        record: Callable[[], pb.WorkerRecord],
        on_load_change: Callable[[], None],
        plan_switch: Callable[[pb.SwitchRoleRequest], Switch],
    ) -> None:
        """`plan_switch` raises RequestError for a switch that the worker can't make."""
        self._plan_switch = plan_switch
        self._lifecycle = lifecycle
        self._replicas = replicas
        self._record = record
        self._on_load_change = on_load_change
        self._kv_events = KvEventPublisher(replicas)

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.DescribeResponse:
        return pb.DescribeResponse(worker=self._record())

    async def WatchCache(self, request: pb.WatchCacheRequest, context: Context) -> None:  # type: ignore[override]
        await until(self._lifecycle.ended.wait(), self._kv_events.stream(context.write))

    async def WatchState(self, request: pb.WatchStateRequest, context: Context) -> None:  # type: ignore[override]
        try:
            self._lifecycle.check_incarnation(request.incarnation)
        except RequestError as error:
            await abort(context, error)
        await self._lifecycle.follow(
            lambda: context.write(pb.WatchStateResponse(worker=self._record()))
        )

    async def ListRequests(
        self, request: pb.ListRequestsRequest, context: Context
    ) -> pb.ListRequestsResponse:
        found = [status for replica in self._replicas for status in replica.list_requests()]
        if request.request_id:
            found = [status for status in found if status.request_id == request.request_id]
        return pb.ListRequestsResponse(requests=found)

    async def Drain(self, request: pb.DrainRequest, context: Context) -> pb.DrainResponse:
        self._lifecycle.drain_and_exit()
        return pb.DrainResponse(requests_active=self._lifecycle.num_calls)

    async def SwitchRole(
        self, request: pb.SwitchRoleRequest, context: Context
    ) -> pb.SwitchRoleResponse:
        try:
            self._lifecycle.check_incarnation(request.incarnation)
            self._lifecycle.drain_and_switch(self._plan_switch(request))
        except RequestError as error:
            await abort(context, error)
        return pb.SwitchRoleResponse()

    async def FlushCache(
        self, request: pb.FlushCacheRequest, context: Context
    ) -> pb.FlushCacheResponse:
        pages_freed = sum(replica.flush_cache() for replica in self._replicas)
        self._on_load_change()
        return pb.FlushCacheResponse(pages_freed=pages_freed)
