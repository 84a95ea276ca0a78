"""Mooncake's transfer engine, over RDMA or TCP."""

import logging
import os
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pdmesh.config.values import join_address
from pdmesh.kv_transfer.transport import mooncake_build
from pdmesh.kv_transfer.transport.base import (
    Network,
    Reader,
    Transport,
    TransportError,
    checked_address,
)
from pdmesh.kv_transfer.transport.poller import Poller
from pdmesh.kv_transfer.transport.ranges import Ranges
from pdmesh.kv_transfer.transport.rdma import has_peermem
from pdmesh.v1.transport_pb2 import TransportEndpoint

log = logging.getLogger(__name__)

MAX_OUTSTANDING_RANGES = 512
"""Over TCP, Mooncake fails beyond about 2,048 ranges to one peer."""
STATUS_COMPLETED = 1
STATUS_FAILED = -1
STDERR_FD = 2
NVLINK_VARIABLES = ("MC_FORCE_MNNVL", "MC_INTRANODE_NVLINK")


def _configure(network: Network, rdma: bool) -> None:
    """Sets the environment variables that Mooncake reads when it starts."""
    if os.environ.get("MC_TCP_PROTO") == "1":
        raise TransportError("MC_TCP_PROTO=1 reports reads that never happened; unset it")
    os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
    # Without a refresh, reads from a peer that has restarted on the same port keep failing.
    os.environ.setdefault("MC_TE_METADATA_REFRESH_INTERVAL_SECONDS", "10")
    if not rdma:
        os.environ["MC_FORCE_TCP"] = "1"
        os.environ.pop("MC_FORCE_HCA", None)
    elif not any(name in os.environ for name in NVLINK_VARIABLES):
        # Otherwise Mooncake turns to TCP when it finds no NIC, and doesn't say so.
        os.environ["MC_FORCE_HCA"] = "1"
    if not has_peermem():
        # Mooncake then registers GPU memory through DMA-BUF, which needs no further module.
        os.environ.setdefault("WITH_NVIDIA_PEERMEM", "0")
    if network.rdma_gid_index:
        os.environ["MC_GID_INDEX"] = network.rdma_gid_index
    if network.ports:
        os.environ["MC_MIN_RPC_PORT"] = str(network.ports[0])
        os.environ["MC_MAX_RPC_PORT"] = str(network.ports[-1])


def _suitable_extra() -> str:
    return mooncake_build.suitable_extra(torch.cuda.is_available(), torch.version.cuda)


def _check_tcp_can_reach(memory: Sequence[Tensor]) -> None:
    """The build without a GPU runtime would take a GPU's addresses for the host's, and crash."""
    is_on_gpu = not all(tensor.is_cpu for tensor in memory)
    if is_on_gpu and mooncake_build.installed_builds() == [mooncake_build.CPU_BUILD]:
        advice = mooncake_build.replacement_advice(_suitable_extra())
        raise TransportError(f"this build of Mooncake can't read a GPU's memory; {advice}")


class MooncakeTransport(Transport):
    def __init__(self, memory: Sequence[Tensor], network: Network, *, rdma: bool) -> None:
        super().__init__(memory)
        self.name = "mooncake" if rdma else "mooncake_tcp"
        if not rdma:
            _check_tcp_can_reach(memory)
        _configure(network, rdma)
        try:
            from mooncake.engine import TransferEngine
        except ImportError as error:
            message = mooncake_build.explain_import_error(str(error), _suitable_extra())
            raise TransportError(message) from None
        self._engine = TransferEngine()
        with _stderr_lines() as printed:
            started = self._start(network, rdma)
        if not started:
            advice = "; `pdmesh doctor` checks what RDMA needs" if rdma else ""
            raise TransportError(f"Mooncake didn't start: {' '.join(printed[-3:])}{advice}")
        log.debug("Mooncake said: %s", " ".join(printed))
        self._address = join_address(network.advertise_host, self._engine.get_rpc_port())
        log.warning(
            "Mooncake listens on every interface, without authentication: whoever reaches its "
            "ports can read and write this worker's memory; see docs/security.md"
        )

    def _start(self, network: Network, rdma: bool) -> bool:
        """Starts the engine and registers the regions. Mooncake's calls return 0 on success."""
        protocol = "rdma" if rdma else "tcp"
        device = network.rdma_device if rdma and network.rdma_device else ""
        if self._engine.initialize(network.advertise_host, "P2PHANDSHAKE", protocol, device):
            return False
        return not any(
            self._engine.register_memory(region.address, region.num_bytes)
            for region in self.regions
        )

    def _metadata(self) -> bytes:
        return self._address.encode()

    def _connect(self, peer: TransportEndpoint) -> Reader:
        return _MooncakeReader(self._engine, self, peer)


class _MooncakeReader:
    """Submits each range as a batch of its own, and waits for every one.

    Mooncake's call for a whole batch spins a core, and returns at the first failed range
    while the others can still land. A single range fails only once its connection is closed.
    """

    def __init__(self, engine: Any, local: Transport, peer: TransportEndpoint) -> None:
        self._engine = engine
        self._poller = Poller()
        self._local_regions = local.regions
        self._remote_regions = peer.regions
        self._address = checked_address(peer.metadata.decode(errors="replace"))

    def read(self, ranges: Ranges) -> None:
        local = ranges.local_offsets + self._local_regions[ranges.local_region].address
        remote = ranges.remote_offsets + self._remote_regions[ranges.remote_region].address
        unsent = deque(zip(local.tolist(), remote.tolist(), ranges.lengths.tolist(), strict=True))
        batches: deque[int] = deque()
        failed = False

        def advance() -> bool:
            """Collects ended batches and submits more. Returns whether none is outstanding."""
            nonlocal failed
            while batches:
                status = self._engine.transfer_check_status(batches[0])
                if status == STATUS_FAILED:
                    failed = True
                elif status != STATUS_COMPLETED:
                    break
                batches.popleft()
            while unsent and not failed and len(batches) < MAX_OUTSTANDING_RANGES:
                local_address, remote_address, length = unsent.popleft()
                batch = self._engine.batch_transfer_async_read(
                    self._address, [local_address], [remote_address], [length]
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
        """Mooncake reuses its connections, and has no call that closes one."""


@contextmanager
def _stderr_lines() -> Iterator[list[str]]:
    """Collects what native code prints. Mooncake logs errors even when it starts well."""
    lines: list[str] = []
    with tempfile.TemporaryFile() as file:
        original = os.dup(STDERR_FD)
        os.dup2(file.fileno(), STDERR_FD)
        try:
            yield lines
        finally:
            os.dup2(original, STDERR_FD)
            os.close(original)
            file.seek(0)
            lines += file.read().decode(errors="replace").splitlines()
