"""A gRPC server with health and reflection, so that grpcurl needs no proto files."""

import grpc
from google.protobuf.descriptor import FileDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from pdmesh.errors import StartupError
from pdmesh.rpc.options import SERVER_OPTIONS, bind


class RpcServer:
    """Binds at once, so that a busy port is reported before anything slow begins."""

    def __init__(self, host: str, port: int, port_flag: str = "--port") -> None:
        self.server = grpc.aio.server(options=SERVER_OPTIONS)
        self._health = health.aio.HealthServicer()
        self._names: list[str] = []
        try:
            self.port = bind(self.server, host, [port])
        except OSError as error:
            raise StartupError(f"{error.strerror}; see --host and {port_flag}") from None

    async def start(self, *files: FileDescriptor, serving: bool = True) -> None:
        """`files` define the services that have been added to `server`."""
        self._names = [s.full_name for file in files for s in file.services_by_name.values()]
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        names = [*self._names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self.server)
        await self.set_serving(serving)
        await self.server.start()

    async def set_serving(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ["", *self._names]:
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    async def stop(self) -> None:
        await self.server.stop(grace=None)
