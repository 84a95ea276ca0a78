"""A gRPC server with health and reflection, so that grpcurl needs no proto files."""

import logging
from typing import Self

import grpc
from google.protobuf.descriptor import FileDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from pdmesh.errors import StartupError
from pdmesh.rpc.access import Access
from pdmesh.rpc.addresses import is_loopback
from pdmesh.rpc.guard import Guard, Lock
from pdmesh.rpc.options import MAX_MESSAGE_BYTES, SERVER_OPTIONS, Options, bind
from pdmesh.rpc.tls import Tls

log = logging.getLogger(__name__)


class RpcServer:
    """Binds at once, so that a busy port is reported before anything slow begins."""

    def __init__(
        self,
        host: str,
        port: int,
        lock: Lock,
        tls: Tls | None,
        port_flag: str = "--port",
        max_message_bytes: int = MAX_MESSAGE_BYTES,
        options: Options | None = None,
    ) -> None:
        limit = ("grpc.max_receive_message_length", max_message_bytes)
        self.server = grpc.aio.server(
            interceptors=[Guard(lock)] if lock.keys else [],
            options=[*SERVER_OPTIONS, limit, *(options or [])],
        )
        self._health = health.aio.HealthServicer()
        self._names: list[str] = []
        try:
            self.port = bind(self.server, host, [port], tls.for_server() if tls else None)
        except OSError as error:
            raise StartupError(f"{error.strerror}; see --host and {port_flag}") from None

    @classmethod
    def inside(cls, host: str, port: int, access: Access, options: Options | None = None) -> Self:
        """One that only the mesh's own processes call."""
        server = cls(host, port, access.lock, access.tls, options=options)
        if access.is_open and not is_loopback(host):
            log.warning(
                "whoever reaches %s can join and use this mesh; set PDMESH_CLUSTER_TOKEN", host
            )
        return server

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

    async def stop(self, grace_s: float | None = None) -> None:
        await self.server.stop(grace_s)
