"""Moves one rank's KV to and from its peers. Its methods block, and run on the rank's threads."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, field

from pdmesh.kv.device import SideStream, synchronize_stream
from pdmesh.kv.memory import allocate_bytes
from pdmesh.kv_transfer.packer import Packer
from pdmesh.kv_transfer.pages import RankPages
from pdmesh.kv_transfer.plan.pool_plan import Chunk, HeadRoute, PoolPlan
from pdmesh.kv_transfer.plan.transfer_plan import TransferPlan
from pdmesh.kv_transfer.probe import Probe
from pdmesh.kv_transfer.transport.base import Link, TransportConfig, TransportError
from pdmesh.kv_transfer.transport.ranges import one_range
from pdmesh.kv_transfer.transport.select import Transports
from pdmesh.kv_transfer.warm_up import PackerWarmUp
from pdmesh.v1.transport_pb2 import TransportEndpoint


@dataclass
class _PeerLinks:
    """This rank's links to the ranks of one prefill worker."""

    staging_region: int
    """The number of the peer's staging region. Its probe's region is the next."""
    links: dict[tuple[int, int], Link] = field(default_factory=dict)
    """They are keyed by the peer's replica and its rank in that replica."""
    probe_bytes: dict[Link, bytes] = field(default_factory=dict)
    """What a test read over each link must return."""


def _one_for_each_block(pool_plan: PoolPlan, routes: list[HeadRoute]) -> Iterable[HeadRoute]:
    """A prefill rank's routes that carry the same heads share a block, which is packed once."""
    offsets = pool_plan.source_staging_layout.offsets
    return {offsets[route]: route for route in routes}.values()


class TransferAgent:
    """It registers these regions, in order: each cache group, the staging buffer and the probe."""

    def __init__(
        self, rank: int, pages: RankPages, config: TransportConfig, fallbacks: Counter[str]
    ) -> None:
        """`rank` counts within the replica."""
        self._rank = rank
        self._pages = pages
        staging = allocate_bytes(config.staging_bytes, pages.device)
        self._packer = Packer(pages, staging)
        self._warm_up = PackerWarmUp(pages)
        self._probe = Probe(pages.device)
        self._side_stream = SideStream(pages.device)
        synchronize_stream(pages.device)
        self._staging_region = len(pages.regions)
        regions = [*pages.regions, staging, self._probe.memory]
        self.transports = Transports(config.transports, regions, config.network, fallbacks)
        self._peers: dict[str, _PeerLinks] = {}
        """They are keyed by connection id."""

    # On a prefill rank.

    def endpoint(self, transport: str) -> TransportEndpoint:
        """Starts the transport if need be, and says how a peer reads this rank through it."""
        endpoint = self.transports.start_first([transport]).endpoint()
        endpoint.probe = self._probe.random_bytes
        return endpoint

    def warm_up_packing(self, plan: TransferPlan) -> None:
        """Compiles the kernels that `prepare` will need for this plan. It touches no page."""
        with self._side_stream():
            for pool_plan in plan.pool_plans:
                if pool_plan.staged:
                    routes = _one_for_each_block(pool_plan, self._routes_out(pool_plan))
                    self._warm_up.pack(pool_plan, routes)

    def prepare(self, pool_plan: PoolPlan, chunk: Chunk) -> dict[HeadRoute, int]:
        """Packs this rank's part of the chunk, and returns its checksums, where the plan asks."""
        routes = self._routes_out(pool_plan)
        with self._side_stream():
            if pool_plan.staged:
                self._packer.pack(pool_plan, _one_for_each_block(pool_plan, routes), chunk)
                synchronize_stream(self._pages.device)
            if not pool_plan.checksums:
                return {}
            return {
                route: self._packer.source_checksum(pool_plan, route, chunk) for route in routes
            }

    # On a decode rank.

    def connect(
        self,
        connection_id: str,
        plan: TransferPlan,
        endpoints: Sequence[TransportEndpoint],
        timeout_s: float,
    ) -> None:
        """Links to each prefill rank that this rank will read, and tests every link.

        It also compiles the kernels that `fetch` will need for this plan, and touches no page.
        """
        peer = _PeerLinks(staging_region=len(plan.sources[0].groups))
        self._peers[connection_id] = peer
        sources = {
            route.source for pool_plan in plan.pool_plans for route in self._routes_in(pool_plan)
        }
        for index, endpoint in enumerate(endpoints):
            replica, source = divmod(index, len(plan.sources))
            if source in sources:
                link = self.transports.start_first([endpoint.transport]).link(endpoint)
                peer.links[replica, source] = link
                peer.probe_bytes[link] = endpoint.probe
        self.test_links(connection_id, timeout_s)
        with self._side_stream():
            for pool_plan in plan.pool_plans:
                scattered = filter(pool_plan.needs_scatter, self._routes_in(pool_plan))
                self._warm_up.scatter(pool_plan, scattered)

    def test_links(self, connection_id: str, timeout_s: float) -> None:
        """Raises TransportError unless a test read returns the right bytes over each link."""
        peer = self._peers.get(connection_id)
        if peer is None:
            return
        for link, expected in peer.probe_bytes.items():
            found = self._probe.read(
                link, peer.staging_region + 1, self._staging_region + 1, timeout_s
            )
            if found != expected:
                raise TransportError("the test read returned the wrong bytes")

    def disconnect(self, connection_id: str) -> None:
        if peer := self._peers.pop(connection_id, None):
            for link in list(peer.links.values()):
                link.close()

    def fetch(self, connection_id: str, pool_plan: PoolPlan, chunk: Chunk) -> int:
        """Reads this rank's heads of the chunk into its pages, and returns the number of ranges.

        Whether it returns or raises, no more bytes can land afterwards. Calls may overlap: a link
        then reads for one of them while another scatters.
        """
        routes = self._routes_in(pool_plan)
        links = [self._link(connection_id, chunk.source_replica, route.source) for route in routes]
        ranges = [pool_plan.ranges(route, chunk) for route in routes]
        reads = [link.read([own]) for link, own in zip(links, ranges, strict=True)]
        wait(reads)
        for read in reads:
            read.result()
        with self._side_stream():
            try:
                self._packer.scatter(pool_plan, filter(pool_plan.needs_scatter, routes), chunk)
            finally:
                synchronize_stream(self._pages.device)
            self._verify_checksums(pool_plan, chunk)
        return sum(map(len, ranges))

    def time_reads(self, connection_id: str, offset: int, num_bytes: int, count: int) -> float:
        """Times `count` reads of the peer's staging buffer into this rank's, at `offset`."""
        link = self._link(connection_id, replica=0, source=0)
        remote_region = self._peers[connection_id].staging_region
        ranges = one_range(remote_region, self._staging_region, 0, offset, num_bytes)
        link.read([ranges]).result()  # The first read also faults the memory in.
        started = time.perf_counter()
        for _ in range(count):
            link.read([ranges]).result()
        return time.perf_counter() - started

    def prefault(self, pool: int, start_page: int, end_page: int) -> None:
        """Makes these pages resident, so that a read into them takes no page faults."""
        self._pages.prefault(pool, start_page, end_page)

    def _routes_out(self, pool_plan: PoolPlan) -> list[HeadRoute]:
        return [route for route in pool_plan.routes if route.source == self._rank]

    def _routes_in(self, pool_plan: PoolPlan) -> list[HeadRoute]:
        return [route for route in pool_plan.routes if route.destination == self._rank]

    def _link(self, connection_id: str, replica: int, source: int) -> Link:
        try:
            return self._peers[connection_id].links[replica, source]
        except KeyError:
            message = f"there is no link to rank {source} of replica {replica}"
            raise TransportError(message) from None

    def _verify_checksums(self, pool_plan: PoolPlan, chunk: Chunk) -> None:
        for route, expected in zip(pool_plan.routes, chunk.checksums, strict=False):
            if route.destination != self._rank:
                continue
            if self._packer.destination_checksum(pool_plan, route, chunk) != expected:
                raise TransportError(
                    f"the checksum of tokens {chunk.start} to {chunk.end} from rank "
                    f"{route.source} doesn't match"
                )
