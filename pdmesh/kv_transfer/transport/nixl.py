"""NIXL over UCX: a direct copy on one host, else RDMA or TCP.

It uses NIXL's bindings and not its Python agent, whose progress thread spins while idle.
"""

import logging
import os
import threading
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from pdmesh.kv_transfer.transport.base import Network, Reader, Transport, TransportError
from pdmesh.kv_transfer.transport.poller import Poller
from pdmesh.kv_transfer.transport.ranges import Int64Array, Ranges
from pdmesh.kv_transfer.transport.rdma import rdma_ports
from pdmesh.rpc.addresses import interface_of
from pdmesh.v1.transport_pb2 import MemoryRegion, TransportEndpoint

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

PROGRESS_DELAY_US = 100_000


@contextmanager
def _as_transport_error(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's exceptions have no narrower base.
        raise TransportError(f"NIXL couldn't {action}: {error}") from error


def _rdma_ports_of(network: Network) -> list[str]:
    return [port for name in (network.rdma_device or "").split(",") for port in rdma_ports(name)]


def _configure(network: Network) -> None:
    """Sets the environment variables that NIXL and UCX read when they start."""
    os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
    os.environ.setdefault("UCX_WARN_UNUSED_ENV_VARS", "n")
    nics = _rdma_ports_of(network)
    interface = interface_of(network.host)
    if network.rdma_gid_index:
        os.environ["UCX_IB_GID_INDEX"] = network.rdma_gid_index
    if network.rdma_device:
        os.environ["UCX_NET_DEVICES"] = ",".join(nics)
    elif interface:
        # UCX would otherwise listen on, and probe, every interface.
        os.environ.setdefault("UCX_NET_DEVICES", ",".join([*nics, interface]))
    if network.ports:
        os.environ["UCX_TCP_PORT_RANGE"] = f"{network.ports[0]}-{network.ports[-1]}"


class NixlTransport(Transport):
    name = "nixl"

    def __init__(self, memory: Sequence["Tensor"], network: Network) -> None:
        super().__init__(memory)
        _configure(network)
        with _as_transport_error("start"):
            from nixl import _bindings

            config = _bindings.nixlAgentConfig()
            config.useProgThread = True
            config.useListenThread = False
            config.pthrDelay = PROGRESS_DELAY_US
            config.syncMode = _bindings.NIXL_THREAD_SYNC_STRICT
            self.bindings: Any = _bindings
            # A name is never reused, so a restarted peer can't be taken for its predecessor.
            self.agent = _bindings.nixlAgent(f"pdmesh-{uuid.uuid4().hex}", config)
            self.agent.createBackend("UCX", {})
            for region in self.regions:
                block = (region.address, region.num_bytes, region.gpu, "")
                self.agent.registerMem(_bindings.nixlRegDList(self._segment(region), [block]), [])
            self._agent_metadata: bytes = self.agent.getLocalMD()
        if os.environ.get("UCX_NET_DEVICES") != "lo":
            log.warning(
                "NIXL listens beyond loopback, without authentication: whoever reaches its ports "
                "can read and write this worker's memory; see docs/security.md"
            )
            if not _rdma_ports_of(network):
                log.warning(
                    "without RDMA, NIXL uses TCP between hosts, and UCX then aborts a prefill "
                    "worker if a decode worker dies in mid-read; --transport mooncake_tcp and "
                    "grpc don't have this fault"
                )
        self._links_to: Counter[str] = Counter()
        """The number of open links to each peer, by the name of its NIXL agent."""
        self._links_lock = threading.Lock()

    def _segment(self, region: MemoryRegion) -> Any:
        return self.bindings.VRAM_SEG if region.HasField("gpu") else self.bindings.DRAM_SEG

    def descriptors(self, region: MemoryRegion, offsets: Int64Array, lengths: Int64Array) -> Any:
        """Lists ranges as NIXL takes them: a row of address, length and device for each."""
        columns = [offsets + region.address, lengths, np.full_like(lengths, region.gpu)]
        table = np.stack(columns, axis=1).astype(np.uint64)
        return self.bindings.nixlXferDList(self._segment(region), table)

    def _metadata(self) -> bytes:
        return self._agent_metadata

    def _connect(self, peer: TransportEndpoint) -> Reader:
        with self._links_lock, _as_transport_error("connect"):
            name = self.agent.loadRemoteMD(peer.metadata).decode()
            self._links_to[name] += 1
        return _NixlReader(self, name, peer.regions)

    def disconnect(self, name: str) -> None:
        """Forgets the peer, unless a newer link to it is open."""
        with self._links_lock, _as_transport_error("disconnect"):
            self._links_to[name] -= 1
            if not self._links_to[name]:
                del self._links_to[name]
                self.agent.invalidateRemoteMD(name)


class _NixlReader:
    def __init__(
        self, transport: NixlTransport, peer_name: str, peer_regions: Sequence[MemoryRegion]
    ) -> None:
        self._transport = transport
        self._peer_name = peer_name
        self._peer_regions = peer_regions
        self._poller = Poller()

    def read(self, ranges: Ranges) -> None:
        """An error means that UCX has closed the endpoint, which ends all of its transfers."""
        transport = self._transport
        agent = transport.agent
        bindings = transport.bindings
        with _as_transport_error("read"):
            local_region = transport.regions[ranges.local_region]
            remote_region = self._peer_regions[ranges.remote_region]
            handle = agent.createXferReq(
                bindings.NIXL_READ,
                transport.descriptors(local_region, ranges.local_offsets, ranges.lengths),
                transport.descriptors(remote_region, ranges.remote_offsets, ranges.lengths),
                self._peer_name,
                b"",  # The peer gets no notification.
                [],  # NIXL may use any of its back ends.
            )
            try:
                if agent.postXferReq(handle, b"") != bindings.NIXL_SUCCESS:
                    self._poller.wait(
                        lambda: agent.getXferStatus(handle) == bindings.NIXL_SUCCESS,
                        ranges.num_bytes,
                    )
            finally:
                agent.releaseXferReq(handle)

    def close(self) -> None:
        self._transport.disconnect(self._peer_name)
