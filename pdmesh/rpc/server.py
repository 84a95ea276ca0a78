"""A gRPC server with health and reflection, so that grpcurl needs no proto files."""

import logging
from typing import Self

import grpc
from google.protobuf.descriptor import FileDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from pdmesh.errors import StartupError
from pdmesh.rpc.addresses import is_loopback
from pdmesh.rpc.auth import ApiKeys, AuthInterceptor
from pdmesh.rpc.credentials import ClusterCredentials
from pdmesh.rpc.options import MAX_MESSAGE_BYTES, SERVER_OPTIONS, Options, bind, last_wins
from pdmesh.rpc.tls import Tls

log = logging.getLogger(__name__)

GRPC_CORE_LOGGER = "grpc._cython.cygrpc"
CALL_ENDED_ERROR = 'Failed "execute_batch"'
"""gRPC's error starts with this when a message or status is sent on a call that has ended."""


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """A caller may cancel at any moment, and that is no fault of the server.

    gRPC ignores a failed send only if it has already seen the cancellation. When the two come in
    the other order, it logs a traceback.
    """
    error = record.exc_info[1] if record.exc_info else None
    is_from_grpc = isinstance(error, grpc.aio.InternalError)
    return not (is_from_grpc and str(error).startswith(CALL_ENDED_ERROR))


class RpcServer:
    """Binds at once, so that a busy port is reported before anything slow begins."""

    def __init__(
        self,
        host: str,
        port: int,
        api_keys: ApiKeys,
        tls: Tls | None,
        port_flag: str = "--port",
        max_message_bytes: int = MAX_MESSAGE_BYTES,
        options: Options | None = None,
    ) -> None:
        logging.getLogger(GRPC_CORE_LOGGER).addFilter(_is_worth_logging)
        limit = ("grpc.max_receive_message_length", max_message_bytes)
        self.server = grpc.aio.server(
            interceptors=[AuthInterceptor(api_keys)] if api_keys.keys else [],
            options=last_wins([*SERVER_OPTIONS, limit, *(options or [])]),
        )
        self._health = health.aio.HealthServicer()
        self._service_names: list[str] = []
        try:
            self.port = bind(self.server, host, [port], tls.for_server() if tls else None)
        except OSError as error:
            raise StartupError(f"{error.strerror}; see --host and {port_flag}") from None

    @classmethod
    def for_cluster(
        cls,
        host: str,
        port: int,
        credentials: ClusterCredentials,
        options: Options | None = None,
        port_flag: str = "--port",
    ) -> Self:
        """Returns a server that only the mesh's own processes may call."""
        server = cls(host, port, credentials.api_keys, credentials.tls, port_flag, options=options)
        if credentials.is_open and not is_loopback(host):
            log.warning(
                "whoever reaches %s can join and use this mesh; set PDMESH_CLUSTER_TOKEN", host
            )
        return server

    async def start(self, *files: FileDescriptor, serving: bool = True) -> None:
        """`files` define the services that have been added to `server`."""
        for file in files:
            self._service_names += [service.full_name for service in file.services_by_name.values()]
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        names = [*self._service_names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self.server)
        await self.set_serving(serving)
        await self.server.start()

    async def set_serving(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        status = statuses.SERVING if serving else statuses.NOT_SERVING
        for name in [health.OVERALL_HEALTH, *self._service_names]:
            await self._health.set(name, status)

    async def stop(self, grace_s: float | None = None) -> None:
        await self.server.stop(grace_s)
