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
from numpy.typing import NDArray

from pdmesh.kv.ranges import Ranges
from pdmesh.rpc.addresses import interface_of
from pdmesh.transport.available import rdma_ports
from pdmesh.transport.base import Connection, Network, Poller, Transport, TransportError
from pdmesh.v1.transport_pb2 import MemoryRegion, TransportEndpoint

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

PROGRESS_DELAY_US = 100_000


@contextmanager
def _translated(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's exceptions have no narrower base.
        raise TransportError(f"NIXL couldn't {action}: {error}") from error


class NixlTransport(Transport):
    name = "nixl"

    def __init__(self, memory: Sequence["Tensor"], network: Network) -> None:
        super().__init__(memory)
        os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
        os.environ.setdefault("UCX_WARN_UNUSED_ENV_VARS", "n")
        nics, interface = rdma_ports(network.rdma_device), interface_of(network.host)
        if network.rdma_gid_index:
            os.environ["UCX_IB_GID_INDEX"] = network.rdma_gid_index
        if network.rdma_device:
            os.environ["UCX_NET_DEVICES"] = ",".join(nics)
        elif interface:
            # UCX would otherwise listen on, and probe, every interface.
            os.environ.setdefault("UCX_NET_DEVICES", ",".join([*nics, interface]))
        if network.ports:
            os.environ["UCX_TCP_PORT_RANGE"] = f"{network.ports[0]}-{network.ports[-1]}"
        with _translated("start"):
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
        self._links_to: Counter[str] = Counter()
        self._links_lock = threading.Lock()

    def _segment(self, region: MemoryRegion) -> Any:
        return self.bindings.VRAM_SEG if region.HasField("gpu") else self.bindings.DRAM_SEG

    def descriptors(
        self, region: MemoryRegion, offsets: NDArray[np.int64], lengths: NDArray[np.int64]
    ) -> Any:
        columns = [offsets + region.address, lengths, np.full_like(lengths, region.gpu)]
        table = np.stack(columns, axis=1).astype(np.uint64)
        return self.bindings.nixlXferDList(self._segment(region), table)

    def _metadata(self) -> bytes:
        return self._agent_metadata

    def _connect(self, peer: TransportEndpoint) -> Connection:
        with self._links_lock, _translated("connect"):
            name = self.agent.loadRemoteMD(peer.metadata).decode()
            self._links_to[name] += 1
        return _Connection(self, name, peer.regions)

    def disconnect(self, name: str) -> None:
        """Forgets the peer, unless a newer link to it is open."""
        with self._links_lock, _translated("disconnect"):
            self._links_to[name] -= 1
            if not self._links_to[name]:
                del self._links_to[name]
                self.agent.invalidateRemoteMD(name)


class _Connection:
    def __init__(self, local: NixlTransport, name: str, regions: Sequence[MemoryRegion]) -> None:
        self._local = local
        self._name = name
        self._poller = Poller()
        self._regions = regions

    def read(self, ranges: Ranges) -> None:
        """An error means that UCX has closed the endpoint, which ends all of its transfers."""
        local, agent, bindings = self._local, self._local.agent, self._local.bindings
        with _translated("read"):
            to, from_ = local.regions[ranges.local_region], self._regions[ranges.remote_region]
            handle = agent.createXferReq(
                bindings.NIXL_READ,
                local.descriptors(to, ranges.local_offsets, ranges.lengths),
                local.descriptors(from_, ranges.remote_offsets, ranges.lengths),
                self._name,
                b"",
                [],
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
        self._local.disconnect(self._name)
