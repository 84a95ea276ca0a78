"""A role is the service that a worker hosts: prefill or decode. Each lives in services/."""

import importlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, cast

import grpc
from google.protobuf.descriptor import FileDescriptor

from pdmesh.kv_transfer.interface import TransferStats
from pdmesh.rpc.credentials import ClusterCredentials
from pdmesh.v1 import worker_pb2
from pdmesh.v1.worker_pb2 import Pairing, WorkerInfo, WorkerRecord
from pdmesh.worker.lifecycle import Lifecycle
from pdmesh.worker.replicas import ReplicaSet


@dataclass(frozen=True)
class RoleContext:
    """What a worker gives its role, once the model is loaded."""

    info: WorkerInfo
    record: Callable[[], WorkerRecord]
    """It returns the worker's record as its peers see it now."""
    replicas: ReplicaSet
    lifecycle: Lifecycle
    credentials: ClusterCredentials
    transfer_stats: TransferStats
    fallbacks: Counter[str]


class Role(Protocol):
    kind: ClassVar[worker_pb2.Role.ValueType]
    service_file: ClassVar[FileDescriptor]
    """The proto file that defines its service, for health checks and reflection."""

    def __init__(self, settings: Any, context: RoleContext) -> None:
        """`settings` is of the role's own subclass of WorkerSettings."""

    def add_to_server(self, server: grpc.aio.Server) -> None: ...

    def pairings(self) -> list[Pairing]:
        """Returns the outcome of each handshake that this role has started."""

    async def run(self) -> None:
        """Does the role's background work. It calls `Lifecycle.become_ready` when it can serve."""

    async def close(self) -> None:
        """Lets go of its peers before a switch. `run` has been cancelled, and no call is left."""


def load_role(name: str) -> type[Role]:
    """The library imports no service, so it finds a role by the name of its module."""
    module = importlib.import_module(f"pdmesh.services.{name}.role")
    return cast(type[Role], module.ROLE)
