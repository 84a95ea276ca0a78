"""What every transport does: register memory, and read ranges of a peer's.

A read can't be cancelled. Its future ends only when no more of its bytes can land, however
long that takes; timeouts belong to the caller, who must then quarantine the destination.
"""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from pdmesh.config.values import split_address
from pdmesh.kv.ranges import Ranges
from pdmesh.rpc.access import Access
from pdmesh.v1.transport_pb2 import MemoryRegion, TransportEndpoint

if TYPE_CHECKING:
    from torch import Tensor


class TransportError(Exception):
    """A transport can't start, connect or finish a read."""


@dataclass(frozen=True)
class Network:
    """Where a transport listens, and how peers reach it."""

    host: str = "127.0.0.1"
    advertise_host: str = "127.0.0.1"
    ports: range | None = None
    rdma_device: str | None = None
    rdma_gid_index: str | None = None
    access: Access = field(default_factory=Access)
    """Only the `grpc` transport can enforce it."""


@dataclass(frozen=True)
class Wiring:
    """How a rank offers its memory."""

    transports: list[str]
    network: Network
    staging_bytes: int


class Connection(Protocol):
    """A back end's side of a link. Only the link's thread calls it."""

    def read(self, ranges: Ranges) -> None:
        """Blocks until the read has really ended. The ranges are checked and not empty."""

    def close(self) -> None: ...


class Transport(ABC):
    """Offers `memory`, tensors of bytes that must stay alive until exit, to peers."""

    name: str

    def __init__(self, memory: Sequence["Tensor"]) -> None:
        self.memory = list(memory)
        self.regions = [
            MemoryRegion(address=x.data_ptr(), num_bytes=x.numel(), gpu=x.device.index)
            for x in memory
        ]

    @abstractmethod
    def _metadata(self) -> bytes: ...

    @abstractmethod
    def _connect(self, peer: TransportEndpoint) -> Connection: ...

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
        connect: Callable[[], Connection],
    ) -> None:
        self.transport = transport
        self._local = local
        self._remote = remote
        self._connect = connect
        self._connection: Connection | None = None
        self._thread = ThreadPoolExecutor(1, f"{transport}-link")
        self._closed = False

    def read(self, plan: Sequence[Ranges]) -> Future[None]:
        """The future fails with TransportError. It can be cancelled only until it starts."""
        if self._closed:
            closed: Future[None] = Future()
            closed.set_exception(TransportError("the link is closed"))
            return closed
        return self._thread.submit(self._read, plan)

    def _read(self, plan: Sequence[Ranges]) -> None:
        if self._closed:
            raise TransportError("the link is closed")
        for ranges in plan:
            check(
                self._remote, ranges.remote_region, ranges.remote_offsets, ranges.lengths, "remote"
            )
            check(self._local, ranges.local_region, ranges.local_offsets, ranges.lengths, "local")
        self._connection = self._connection or self._connect()
        try:
            for ranges in filter(len, plan):
                self._connection.read(ranges)
        except TransportError:
            self._disconnect()  # The next read starts afresh, so no failure is permanent.
            raise

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with contextlib.suppress(TransportError):
                connection.close()

    def close(self) -> None:
        """Returns at once. A read under way runs to its end."""
        if not self._closed:
            self._closed = True
            self._thread.submit(self._disconnect)
            self._thread.shutdown(wait=False)


def check(
    regions: Sequence[MemoryRegion],
    index: int,
    offsets: NDArray[np.int64],
    lengths: NDArray[np.int64],
    side: str,
) -> None:
    """Raises unless every range lies within the region."""
    if not 0 <= index < len(regions) or offsets.shape != lengths.shape:
        raise TransportError(f"the ranges don't fit {side} region {index}")
    size = regions[index].num_bytes
    if regions[index].address + size >= 2**63:
        raise TransportError(f"{side} region {index} is not in memory")
    outside = (offsets < 0) | (lengths <= 0) | (lengths > size) | (offsets > size - lengths)
    if outside.any():
        at = outside.argmax()
        raise TransportError(
            f"{lengths[at]} bytes at offset {offsets[at]} leave {side} region {index}, "
            f"which has {size} bytes"
        )


def checked_address(text: str) -> str:
    try:
        split_address(text)
    except ValueError:
        raise TransportError(f"the peer gave {text[:80]!r} as its address") from None
    return text


class Poller:
    """Waits for one link's reads without taking a core."""

    def __init__(self) -> None:
        self._seconds_per_byte = 0.0

    def wait(self, has_ended: Callable[[], bool], num_bytes: int) -> None:
        """Looks more often as the time nears that the last large read would have taken."""
        started, expected_s = time.monotonic(), self._seconds_per_byte * num_bytes
        while not has_ended():
            waited_s = time.monotonic() - started
            time.sleep(min(0.05, 5e-5 + max((expected_s - waited_s) / 8, waited_s / 50)))
        if num_bytes >= 1 << 20:
            self._seconds_per_byte = (time.monotonic() - started) / num_bytes
