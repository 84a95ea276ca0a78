"""Moves one rank's KV to and from peers. Its methods block, and run on the rank's threads."""

import os
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, wait

import torch

from pdmesh.kernels.base import Kernels
from pdmesh.kv.allocator import PageAllocator
from pdmesh.kv.device import SideStream, settle
from pdmesh.kv.leg import Leg, Piece, Route
from pdmesh.kv.plan import Plan
from pdmesh.kv.pool import KvPool, allocate_bytes
from pdmesh.kv.ranges import one_range
from pdmesh.transport.base import Link, TransportError, Wiring
from pdmesh.transport.select import Transports
from pdmesh.v1.transport_pb2 import TransportEndpoint
from pdmesh.worker.blocks import Blocks

PROBE_BYTES = 64
PROBE_SLOTS = 1024


class Mover:
    """Its regions are the cache groups in order, the staging buffer, and the probe."""

    def __init__(
        self, rank: int, kernels: Kernels, pool: KvPool, wiring: Wiring, fallbacks: Counter[str]
    ) -> None:
        """`rank` is its place within its replica."""
        self._rank = rank
        self._pool = pool
        staging = allocate_bytes(wiring.staging_bytes, pool.device)
        self._blocks = Blocks(kernels, pool, staging)
        # Peers read the first slot. This rank's own test reads land in the others.
        self._probe = allocate_bytes(PROBE_SLOTS * PROBE_BYTES, pool.device)
        self._probe_slots = PageAllocator(PROBE_SLOTS)
        self._probe_slots.allocate(1)
        self._probe_lock = threading.Lock()
        self._probe_bytes = os.urandom(PROBE_BYTES)
        self._probe[:PROBE_BYTES] = torch.tensor(list(self._probe_bytes), dtype=torch.uint8)
        self._aside = SideStream(pool.device)
        settle(pool.device)
        self._staging_region = len(pool.regions)
        memory = [*pool.regions, staging, self._probe]
        self.transports = Transports(wiring.transports, memory, wiring.network, fallbacks)
        self._links: dict[str, dict[tuple[int, int], Link]] = {}
        """By connection, then by the peer's replica and rank."""
        self._probes: dict[Link, bytes] = {}
        """What a test read over each must return."""
        self._peer_staging: dict[str, int] = {}
        """By connection, the region of the peer's staging buffer."""

    def endpoint(self, transport: str) -> TransportEndpoint:
        endpoint = self.transports.first([transport]).endpoint()
        endpoint.probe = self._probe_bytes
        return endpoint

    def prepare(self, leg: Leg, piece: Piece) -> dict[Route, int]:
        """Packs this rank's blocks, and returns its routes' checksums, as the plan asks."""
        routes = [route for route in leg.routes if route.source == self._rank]
        with self._aside():
            if leg.staged:
                self._blocks.pack(leg, {leg.packing.offsets[r]: r for r in routes}.values(), piece)
                settle(self._pool.device)
            summed = routes if leg.checksums else []
            return {route: self._blocks.checksum(leg, route, piece, True) for route in summed}

    def connect(
        self, key: str, plan: Plan, endpoints: Sequence[TransportEndpoint], timeout_s: float
    ) -> None:
        """Links to each rank that this one will read, and tests every link."""
        links = self._links[key] = {}
        routes = [route for leg in plan.legs for route in leg.routes]
        sources = {route.source for route in routes if route.destination == self._rank}
        self._peer_staging[key] = len(plan.sources[0].groups)
        for index, endpoint in enumerate(endpoints):
            replica, source = divmod(index, len(plan.sources))
            if source in sources:
                link = self.transports.first([endpoint.transport]).link(endpoint)
                links[replica, source], self._probes[link] = link, endpoint.probe
        self.test(key, timeout_s)

    def test(self, key: str, timeout_s: float) -> None:
        """Raises TransportError unless a test read passes over each link."""
        probe_region = self._peer_staging.get(key, 0) + 1
        for link in list(self._links.get(key, {}).values()):
            if self._test_read(link, probe_region, timeout_s) != self._probes.get(link):
                raise TransportError("the test read returned the wrong bytes")

    def _test_read(self, link: Link, peer_region: int, timeout_s: float) -> bytes:
        with self._probe_lock:
            if not self._probe_slots.free:
                raise TransportError("too many test reads are outstanding")
            slots = self._probe_slots.allocate(1)
        start = slots[0] * PROBE_BYTES
        landing = self._probe[start : start + PROBE_BYTES].zero_()
        settle(self._pool.device)
        read = link.read([one_range(peer_region, self._staging_region + 1, 0, start, PROBE_BYTES)])

        def release(_: object) -> None:
            with self._probe_lock:
                self._probe_slots.release(slots)

        try:
            read.result(timeout_s)
            return bytes(landing.tolist())
        except TimeoutError:
            read.cancel()  # It can, if it still waits behind one that hangs.
            raise TransportError(f"the test read took over {timeout_s:g} s") from None
        finally:
            read.add_done_callback(release)  # The slot is taken until the read really ends.

    def disconnect(self, key: str) -> None:
        self._peer_staging.pop(key, None)
        for link in list(self._links.pop(key, {}).values()):
            del self._probes[link]
            link.close()

    def _link(self, key: str, replica: int, source: int) -> Link:
        try:
            return self._links[key][replica, source]
        except KeyError:
            raise TransportError(
                f"there is no link to rank {source} of replica {replica}"
            ) from None

    def fetch(self, key: str, leg: Leg, piece: Piece) -> int:
        """Brings this rank's heads into its pool, and returns the number of ranges.

        Whether it returns or raises, nothing more can land.
        """
        routes = [route for route in leg.routes if route.destination == self._rank]
        links = [self._link(key, piece.source_replica, route.source) for route in routes]
        ranges = [leg.ranges(route, piece) for route in routes]
        reads: list[Future[None]] = [link.read([r]) for link, r in zip(links, ranges, strict=True)]
        with self._aside():
            try:
                for route, read in zip(routes, reads, strict=True):
                    read.result()
                    if leg.needs_scatter(route):
                        self._blocks.scatter(leg, route, piece)
            finally:
                wait(reads)
                settle(self._pool.device)
            for route, expected in zip(leg.routes, piece.checksums, strict=False):
                if route in routes and self._blocks.checksum(leg, route, piece, False) != expected:
                    raise TransportError(
                        f"the checksum of tokens {piece.start} to {piece.end} from rank "
                        f"{route.source} doesn't match"
                    )
        return sum(map(len, ranges))

    def time_reads(self, key: str, offset: int, num_bytes: int, count: int) -> float:
        """Seconds taken by `count` reads of the peer's staging into this rank's, at `offset`."""
        link = self._link(key, 0, 0)
        ranges = one_range(self._peer_staging[key], self._staging_region, 0, offset, num_bytes)
        link.read([ranges]).result()  # The first also faults the memory in.
        started = time.perf_counter()
        for _ in range(count):
            link.read([ranges]).result()
        return time.perf_counter() - started
