"""What every transport does: register memory, and read ranges of a peer's.

A read can't be cancelled. Its future ends only when no more of its bytes can land, however
long that takes; timeouts belong to the caller, who must then quarantine the destination.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol, Self

from pdmesh.config.rdma import devices_of_gpu
from pdmesh.config.settings import WorkerSettings
from pdmesh.config.values import in_turn, split_address
from pdmesh.kv_transfer.transport.ranges import Int64Array, Ranges
from pdmesh.rpc.credentials import ClusterCredentials
from pdmesh.runtime.cores import gpu_number_on_node
from pdmesh.v1.transport_pb2 import MemoryRegion, TransportEndpoint

if TYPE_CHECKING:
    from torch import Tensor

ADDRESS_LIMIT = 2**63
"""Addresses are computed in int64, so a region must end below this."""


class TransportError(Exception):
    """A transport can't start, connect or finish a read."""


@dataclass(frozen=True)
class Network:
    """Where a transport listens, and how peers reach it."""

    host: str = "127.0.0.1"
    advertise_host: str = "127.0.0.1"
    ports: range | None = None
    rdma_device: str | None = None
    """Several devices have commas between them."""
    rdma_gid_index: str | None = None
    credentials: ClusterCredentials = field(default_factory=ClusterCredentials)
    """Only the `grpc` transport can enforce the credentials."""

    def for_rank(self, settings: WorkerSettings, rank: int) -> Self:
        """Adds the RDMA devices of a rank's GPU. `rank` counts across the worker's replicas."""
        # A vLLM worker hides the GPUs before its first.
        first = 0 if settings.engine == "vllm" else settings.first_gpu
        gpu = first + rank % settings.ranks_on_a_node
        if settings.device != "cpu":
            gpu = gpu_number_on_node(gpu)
        return replace(
            self,
            rdma_device=devices_of_gpu(settings.rdma_devices, gpu),
            rdma_gid_index=in_turn(settings.rdma_gid_index, gpu),
        )


@dataclass(frozen=True)
class TransportConfig:
    """How a rank offers its memory to peers."""

    transports: list[str]
    network: Network
    staging_bytes: int


class Reader(Protocol):
    """One transport's open connection to a peer. Only the thread of its `Link` calls it."""

    def read(self, ranges: Ranges) -> None:
        """Blocks until the read has really ended. The ranges are checked and not empty."""

    def close(self) -> None: ...


class Transport(ABC):
    """Lets peers read `memory`, which is tensors of bytes that must stay alive until exit."""

    name: str

    def __init__(self, memory: Sequence["Tensor"]) -> None:
        self.memory = list(memory)
        self.regions = [
            MemoryRegion(
                address=tensor.data_ptr(), num_bytes=tensor.numel(), gpu=tensor.device.index
            )
            for tensor in memory
        ]

    @abstractmethod
    def _metadata(self) -> bytes:
        """Returns what a peer's `_connect` needs to reach this transport."""

    @abstractmethod
    def _connect(self, peer: TransportEndpoint) -> Reader:
        """Opens a connection to the peer. It runs on the link's thread, and may block."""

    def endpoint(self) -> TransportEndpoint:
        return TransportEndpoint(
            transport=self.name, metadata=self._metadata(), regions=self.regions
        )

    def link(self, peer: TransportEndpoint) -> "Link":
        """Returns at once; the first read connects."""
        return Link(self.name, self.regions, peer.regions, lambda: self._connect(peer))


class Link:
    """Reads from one peer, one read at a time, on a thread of its own.

    So a peer that hangs holds up no other, and has the bytes of only one read outstanding.
    """

    def __init__(
        self,
        transport: str,
        local: Sequence[MemoryRegion],
        remote: Sequence[MemoryRegion],
        connect: Callable[[], Reader],
    ) -> None:
        self.transport = transport
        self._local_regions = local
        self._remote_regions = remote
        self._connect = connect
        self._reader: Reader | None = None
        self._thread = ThreadPoolExecutor(1, f"{transport}-link")
        self._closed = False

    def read(self, batch: Sequence[Ranges]) -> Future[None]:
        """Queues one read of all the ranges. If any of them leaves its region, none is read.

        The future fails with TransportError. It can be cancelled only until the read starts.
        """
        if self._closed:
            closed: Future[None] = Future()
            closed.set_exception(TransportError("the link is closed"))
            return closed
        return self._thread.submit(self._read, batch)

    def _read(self, batch: Sequence[Ranges]) -> None:
        if self._closed:
            raise TransportError("the link is closed")
        for ranges in batch:
            self._check(ranges)
        if self._reader is None:
            self._reader = self._connect()
        try:
            for ranges in batch:
                if len(ranges) > 0:
                    self._reader.read(ranges)
        except TransportError:
            self._disconnect()  # The next read connects again, so no failure is permanent.
            raise

    def _check(self, ranges: Ranges) -> None:
        lengths = ranges.lengths
        check_ranges(
            self._remote_regions, ranges.remote_region, ranges.remote_offsets, lengths, "remote"
        )
        check_ranges(
            self._local_regions, ranges.local_region, ranges.local_offsets, lengths, "local"
        )

    def _disconnect(self) -> None:
        reader = self._reader
        self._reader = None
        if reader is not None:
            with contextlib.suppress(TransportError):
                reader.close()

    def close(self) -> None:
        """Returns at once. A read that has started runs to its end."""
        if not self._closed:
            self._closed = True
            self._thread.submit(self._disconnect)
            self._thread.shutdown(wait=False)


def check_ranges(
    regions: Sequence[MemoryRegion],
    index: int,
    offsets: Int64Array,
    lengths: Int64Array,
    side: str,
) -> None:
    """Raises TransportError unless every range lies within regions[index]."""
    if not 0 <= index < len(regions) or offsets.shape != lengths.shape:
        raise TransportError(f"the ranges don't fit {side} region {index}")
    size = regions[index].num_bytes
    if regions[index].address + size >= ADDRESS_LIMIT:
        raise TransportError(f"{side} region {index} is not in memory")
    outside = (offsets < 0) | (lengths <= 0) | (lengths > size) | (offsets > size - lengths)
    if outside.any():
        first = outside.argmax()
        raise TransportError(
            f"{lengths[first]} bytes at offset {offsets[first]} leave {side} region {index}, "
            f"which has {size} bytes"
        )


def checked_address(text: str) -> str:
    """Returns a peer's HOST:PORT unchanged, or raises TransportError if it is malformed."""
    try:
        split_address(text)
    except ValueError:
        raise TransportError(f"the peer gave {text[:80]!r} as its address") from None
    return text
