"""Bytes over a gRPC stream, which works anywhere. It has threads and a port of its own."""

import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import torch
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from torch import Tensor

from pdmesh.config.values import join_address
from pdmesh.kv.ranges import Ranges
from pdmesh.rpc.guard import ThreadedGuard
from pdmesh.rpc.options import MAX_MESSAGE_BYTES, SERVER_OPTIONS, bind
from pdmesh.transport.base import (
    Connection,
    Network,
    Transport,
    TransportError,
    check,
    checked_address,
)
from pdmesh.v1 import transport_pb2_grpc
from pdmesh.v1.transport_pb2 import DESCRIPTOR, ReadRequest, ReadResponse, TransportEndpoint

PIECE_BYTES = 1 << 20
MAX_READERS = 64


def _pieces(offsets: Sequence[int], lengths: Sequence[int]) -> Iterator[list[slice]]:
    """Cuts and joins the ranges into pieces of PIECE_BYTES, and a shorter last one."""
    piece: list[slice] = []
    room = PIECE_BYTES
    for start, length in zip(offsets, lengths, strict=True):
        while length:
            taken = min(room, length)
            piece.append(slice(start, start + taken))
            start, length, room = start + taken, length - taken, room - taken
            if not room:
                yield piece
                piece, room = [], PIECE_BYTES
    if piece:
        yield piece


class GrpcTransport(Transport, transport_pb2_grpc.MemoryServicer):
    name = "grpc"

    def __init__(self, memory: Sequence[Tensor], network: Network) -> None:
        super().__init__(memory)
        self._owner = uuid.uuid4().hex
        self._access = access = network.access
        self._server = grpc.server(
            ThreadPoolExecutor(MAX_READERS, "grpc-memory"),
            interceptors=[ThreadedGuard(access.lock)],
            options=[*SERVER_OPTIONS, ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES)],
            maximum_concurrent_rpcs=MAX_READERS,
        )
        transport_pb2_grpc.add_MemoryServicer_to_server(self, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), self._server)
        names = [DESCRIPTOR.services_by_name["Memory"].full_name, health.SERVICE_NAME]
        reflection.enable_server_reflection([*names, reflection.SERVICE_NAME], self._server)
        try:
            credentials = access.tls.for_server() if access.tls else None
            port = bind(self._server, network.host, network.ports or [0], credentials)
        except OSError as error:
            raise TransportError(f"{error.strerror}; see --transport-ports") from None
        self._address = join_address(network.advertise_host, port)
        self._server.start()

    def Read(self, request: ReadRequest, context: grpc.ServicerContext) -> Iterator[ReadResponse]:
        if request.owner != self._owner:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "another process has this port now")
        offsets, lengths = (
            np.array(numbers, dtype=np.uint64).astype(np.int64)
            for numbers in (request.offsets, request.lengths)
        )
        try:
            check(self.regions, request.region, offsets, lengths, "remote")
        except TransportError as error:
            context.abort(grpc.StatusCode.OUT_OF_RANGE, str(error))
        if sum(request.lengths) > self.regions[request.region].num_bytes:
            context.abort(grpc.StatusCode.OUT_OF_RANGE, "the ranges add up to more than the region")
        memory = self.memory[request.region]
        for piece in _pieces(request.offsets, request.lengths):
            yield ReadResponse(data=b"".join(memory[part].cpu().numpy().data for part in piece))

    def _metadata(self) -> bytes:
        return f"{self._owner}@{self._address}".encode()

    def _connect(self, peer: TransportEndpoint) -> Connection:
        owner, _, address = peer.metadata.decode(errors="replace").partition("@")
        return _Connection(
            self.memory, owner, self._access.blocking_channel(checked_address(address))
        )


class _Connection:
    def __init__(self, memory: Sequence[Tensor], owner: str, channel: grpc.Channel) -> None:
        self._memory = memory
        self._owner = owner
        self._channel = channel
        self._stub = transport_pb2_grpc.MemoryStub(self._channel)

    def read(self, ranges: Ranges) -> None:
        """Only this thread writes to the destination, so returning is the read's real end."""
        offsets, lengths = ranges.local_offsets.tolist(), ranges.lengths.tolist()
        request = ReadRequest(
            owner=self._owner,
            region=ranges.remote_region,
            offsets=ranges.remote_offsets.tolist(),
            lengths=lengths,
        )
        memory, call = self._memory[ranges.local_region], self._stub.Read(request)
        unused = memoryview(b"")
        try:
            for offset, length in zip(offsets, lengths, strict=True):
                while length:
                    unused = unused or memoryview(next(call).data)
                    part, unused = unused[:length], unused[length:]
                    _write(memory[offset : offset + len(part)], part)
                    offset, length = offset + len(part), length - len(part)
            if unused or any(extra.data for extra in call):
                raise TransportError("the peer sent more bytes than were asked for")
        except StopIteration:
            raise TransportError("the peer sent fewer bytes than were asked for") from None
        except grpc.RpcError as error:
            raise TransportError(f"gRPC couldn't read: {error.details()}") from None
        finally:
            call.cancel()

    def close(self) -> None:
        self._channel.close()


def _write(destination: Tensor, data: memoryview) -> None:
    source = np.frombuffer(data, dtype=np.uint8)
    if destination.is_cpu:
        destination.numpy()[:] = source
    else:
        destination.copy_(torch.tensor(source))
