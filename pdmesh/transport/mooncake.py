"""Mooncake's transfer engine, over RDMA or TCP."""

import logging
import os
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from pdmesh.config.values import join_address
from pdmesh.kv.ranges import Ranges
from pdmesh.transport.base import (
    Connection,
    Network,
    Poller,
    Transport,
    TransportError,
    checked_address,
)
from pdmesh.v1.transport_pb2 import TransportEndpoint

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

MAX_OUTSTANDING = 512  # Over TCP, Mooncake fails beyond about 2,048 ranges to one peer.
COMPLETED, FAILED = 1, -1


class MooncakeTransport(Transport):
    def __init__(self, memory: Sequence["Tensor"], network: Network, *, rdma: bool) -> None:
        super().__init__(memory)
        self.name = "mooncake" if rdma else "mooncake_tcp"
        if os.environ.get("MC_TCP_PROTO") == "1":
            raise TransportError("MC_TCP_PROTO=1 reports reads that never happened; unset it")
        os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
        # Without this, a peer that restarts on the same port keeps failing.
        os.environ.setdefault("MC_TE_METADATA_REFRESH_INTERVAL_SECONDS", "10")
        if not rdma:
            os.environ["MC_FORCE_TCP"] = "1"
        if network.rdma_gid_index:
            os.environ["MC_GID_INDEX"] = network.rdma_gid_index
        if network.ports:
            os.environ["MC_MIN_RPC_PORT"] = str(network.ports[0])
            os.environ["MC_MAX_RPC_PORT"] = str(network.ports[-1])
        try:
            from mooncake.engine import TransferEngine
        except ImportError as error:
            raise TransportError(
                f"{error}; on Debian, Mooncake needs the packages libibverbs1 libnuma1 libcurl4"
            ) from None
        self._engine = TransferEngine()
        with _stderr_lines() as said:
            protocol, device = ("rdma", network.rdma_device or "") if rdma else ("tcp", "")
            failed = self._engine.initialize(
                network.advertise_host, "P2PHANDSHAKE", protocol, device
            )
            failed = failed or any(
                self._engine.register_memory(region.address, region.num_bytes)
                for region in self.regions
            )
        if failed:
            raise TransportError(f"Mooncake didn't start: {' '.join(said[-3:])}")
        log.debug("Mooncake said: %s", " ".join(said))
        self._address = join_address(network.advertise_host, self._engine.get_rpc_port())
        log.warning(
            "Mooncake listens on every interface, without authentication: whoever reaches its "
            "ports can read and write this worker's memory; see docs/security.md"
        )

    def _metadata(self) -> bytes:
        return self._address.encode()

    def _connect(self, peer: TransportEndpoint) -> Connection:
        return _Connection(self._engine, self, peer)


class _Connection:
    """Submits each range as a batch of its own, and waits for every one.

    Mooncake's call for a whole batch spins a core, and returns at the first failed range
    while the others can still land. A single range fails only once its connection is closed.
    """

    def __init__(self, engine: Any, local: Transport, peer: TransportEndpoint) -> None:
        self._engine = engine
        self._poller = Poller()
        self._local = local.regions
        self._remote = peer.regions
        self._address = checked_address(peer.metadata.decode(errors="replace"))

    def read(self, ranges: Ranges) -> None:
        local = ranges.local_offsets + self._local[ranges.local_region].address
        remote = ranges.remote_offsets + self._remote[ranges.remote_region].address
        unsent = deque(zip(local.tolist(), remote.tolist(), ranges.lengths.tolist(), strict=True))
        batches: deque[int] = deque()
        failed = False

        def advance() -> bool:
            nonlocal failed
            while batches:
                status = self._engine.transfer_check_status(batches[0])
                if status not in (COMPLETED, FAILED):
                    break
                failed |= status == FAILED
                batches.popleft()
            while unsent and not failed and len(batches) < MAX_OUTSTANDING:
                to, from_, length = unsent.popleft()
                batch = self._engine.batch_transfer_async_read(
                    self._address, [to], [from_], [length]
                )
                if batch:
                    batches.append(batch)
                else:
                    failed = True
            return not batches

        self._poller.wait(advance, ranges.num_bytes)
        if failed:
            raise TransportError(f"Mooncake couldn't read from {self._address}")

    def close(self) -> None:
        """Mooncake pools its connections, and has no call that closes one."""


@contextmanager
def _stderr_lines() -> Iterator[list[str]]:
    """Collects what native code prints. Mooncake logs errors even when it starts well."""
    lines: list[str] = []
    with tempfile.TemporaryFile() as file:
        original = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(original, 2)
            os.close(original)
            file.seek(0)
            lines += file.read().decode(errors="replace").splitlines()
