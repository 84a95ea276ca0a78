"""Serves the gRPC Admin service."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from pdmesh.errors import RequestError
from pdmesh.rpc.auth import authorization_in
from pdmesh.rpc.status import Context, abort
from pdmesh.v1 import admin_pb2 as pb
from pdmesh.v1 import admin_pb2_grpc

from ..auth import GatewayAuth
from ..control.operations import Operations

Request = TypeVar("Request")
Response = TypeVar("Response")


class AdminService(admin_pb2_grpc.AdminServicer):
    def __init__(self, auth: GatewayAuth, operations: Operations) -> None:
        self._auth = auth
        self._operations = operations

    async def Scale(self, request: pb.ScaleRequest, context: Context) -> pb.ScaleResponse:
        return await self._serve(self._operations.scale, request, context)

    async def SwitchWorker(
        self, request: pb.SwitchWorkerRequest, context: Context
    ) -> pb.SwitchWorkerResponse:
        return await self._serve(self._operations.switch, request, context)

    async def DrainWorker(
        self, request: pb.DrainWorkerRequest, context: Context
    ) -> pb.DrainWorkerResponse:
        return await self._serve(self._operations.drain, request, context)

    async def Down(self, request: pb.DownRequest, context: Context) -> pb.DownResponse:
        return await self._serve(self._operations.down, request, context)

    async def _serve(
        self, change: Callable[[Request], Awaitable[Response]], request: Request, context: Context
    ) -> Response:
        try:
            self._auth.check_operator(authorization_in(context.invocation_metadata()))
            return await change(request)
        except RequestError as error:
            await abort(context, error)
