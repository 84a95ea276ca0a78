"""The transport that works anywhere: bytes over a gRPC stream, with its own threads and port."""

import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from torch import Tensor

from pdmesh.config.values import join_address
from pdmesh.kv_transfer.transport.base import (
    Network,
    Reader,
    Transport,
    TransportError,
    check_ranges,
    checked_address,
)
from pdmesh.kv_transfer.transport.ranges import Int64Array, Ranges
from pdmesh.kv_transfer.transport.region_copier import RegionCopier, copier_for
from pdmesh.rpc.auth import ThreadedAuthInterceptor
from pdmesh.rpc.options import MAX_MESSAGE_BYTES, SERVER_OPTIONS, bind
from pdmesh.v1 import transport_pb2_grpc
from pdmesh.v1.transport_pb2 import DESCRIPTOR, ReadRequest, ReadResponse, TransportEndpoint

RESPONSE_BYTES = 1 << 20
MAX_READERS = 64


def _take(ranges: deque[tuple[int, int]], num_bytes: int) -> list[slice]:
    """Removes up to this many bytes from the front of the ranges, which are (offset, length)."""
    parts = []
    while ranges and num_bytes:
        offset, length = ranges.popleft()
        taken = min(num_bytes, length)
        parts.append(slice(offset, offset + taken))
        num_bytes -= taken
        if taken < length:
            ranges.appendleft((offset + taken, length - taken))
    return parts


def _as_int64(numbers: Sequence[int]) -> Int64Array:
    """A number that is too large becomes negative, and so fails the check of its range."""
    return np.array(numbers, dtype=np.uint64).astype(np.int64)


class GrpcTransport(Transport, transport_pb2_grpc.MemoryServicer):
    name = "grpc"

    def __init__(self, memory: Sequence[Tensor], network: Network) -> None:
        super().__init__(memory)
        self._copiers = [copier_for(region) for region in memory]
        credentials = network.credentials
        self._credentials = credentials
        self._owner = uuid.uuid4().hex
        """Names this process, so that a successor on the same port refuses its peers' reads."""
        self._server = grpc.server(
            ThreadPoolExecutor(MAX_READERS, "grpc-memory"),
            interceptors=[ThreadedAuthInterceptor(credentials.api_keys)],
            options=[*SERVER_OPTIONS, ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES)],
            maximum_concurrent_rpcs=MAX_READERS,
        )
        transport_pb2_grpc.add_MemoryServicer_to_server(self, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), self._server)
        names = [DESCRIPTOR.services_by_name["Memory"].full_name, health.SERVICE_NAME]
        reflection.enable_server_reflection([*names, reflection.SERVICE_NAME], self._server)
        try:
            server_credentials = credentials.tls.for_server() if credentials.tls else None
            port = bind(self._server, network.host, network.ports or [0], server_credentials)
        except OSError as error:
            raise TransportError(f"{error.strerror}; see --transport-ports") from None
        self._address = join_address(network.advertise_host, port)
        self._server.start()

    def Read(self, request: ReadRequest, context: grpc.ServicerContext) -> Iterator[ReadResponse]:
        if request.owner != self._owner:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "another process has this port now")
        offsets = _as_int64(request.offsets)
        lengths = _as_int64(request.lengths)
        try:
            check_ranges(self.regions, request.region, offsets, lengths, "remote")
        except TransportError as error:
            context.abort(grpc.StatusCode.OUT_OF_RANGE, str(error))
        if sum(request.lengths) > self.regions[request.region].num_bytes:
            context.abort(grpc.StatusCode.OUT_OF_RANGE, "the ranges add up to more than the region")
        copier = self._copiers[request.region]
        unsent = deque(zip(request.offsets, request.lengths, strict=True))
        while unsent:
            yield ReadResponse(data=copier.gather(_take(unsent, RESPONSE_BYTES)))

    def _metadata(self) -> bytes:
        return f"{self._owner}@{self._address}".encode()

    def _connect(self, peer: TransportEndpoint) -> Reader:
        owner, _, address = peer.metadata.decode(errors="replace").partition("@")
        channel = self._credentials.blocking_channel(checked_address(address))
        return _GrpcReader(self._copiers, owner, channel)


class _GrpcReader:
    def __init__(self, copiers: Sequence[RegionCopier], owner: str, channel: grpc.Channel) -> None:
        self._copiers = copiers
        self._owner = owner
        self._channel = channel
        self._stub = transport_pb2_grpc.MemoryStub(self._channel)

    def read(self, ranges: Ranges) -> None:
        """Only this thread starts copies, and it waits for them, so it sees the read's real end."""
        lengths = ranges.lengths.tolist()
        request = ReadRequest(
            owner=self._owner,
            region=ranges.remote_region,
            offsets=ranges.remote_offsets.tolist(),
            lengths=lengths,
        )
        copier = self._copiers[ranges.local_region]
        unwritten = deque(zip(ranges.local_offsets.tolist(), lengths, strict=True))
        missing_bytes = ranges.num_bytes
        call = self._stub.Read(request)
        try:
            for response in call:
                data = response.data
                missing_bytes -= len(data)
                if missing_bytes < 0:
                    raise TransportError("the peer sent more bytes than were asked for")
                if data:
                    copier.scatter(_take(unwritten, len(data)), data)
        except grpc.RpcError as error:
            raise TransportError(f"gRPC couldn't read: {error.details()}") from None
        finally:
            call.cancel()
            copier.wait()
        if missing_bytes:
            raise TransportError("the peer sent fewer bytes than were asked for")

    def close(self) -> None:
        self._channel.close()
