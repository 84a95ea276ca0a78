"""Any geometry to any other, through the real plans, packing and range checks, in memory."""

import random
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from pdmesh.handoff.sender import Sender
from pdmesh.kernels.native import NativeKernels, instruction_sets
from pdmesh.kernels.reference import TorchKernels
from pdmesh.kv import plan as planning
from pdmesh.kv.geometry import CacheGroup, Geometry, KvDtype, Layout
from pdmesh.kv.plan import Piece, Plan
from pdmesh.kv.pool import KvPool
from pdmesh.kv.views import FP8, TORCH_DTYPES
from pdmesh.transport import select
from pdmesh.transport.base import Network, Transport, TransportError, Wiring
from pdmesh.worker.mover import Mover
from tests.support.addresses import element_indices

CPU = torch.device("cpu")
STAGING_BYTES = 1 << 20


@pytest.fixture(autouse=True)
def wire(monkeypatch):
    """A transport within this process. The real ones have their own suite, in tests/mesh."""

    class InMemory(Transport):
        name = "memory"
        owners = []  # noqa: RUF012
        spoils = False

        def __init__(self, memory, network):
            super().__init__(memory)
            self.owners.append(self)

        def _metadata(self):
            return str(self.owners.index(self)).encode()

        def _connect(self, peer):
            return Copier(self.memory, self.owners[int(peer.metadata)].memory)

    class Copier:
        def __init__(self, local, remote):
            self.local, self.remote = local, remote

        def read(self, r):
            into, out_of = self.local[r.local_region].numpy(), self.remote[r.remote_region].numpy()
            for at, to, n in zip(r.remote_offsets, r.local_offsets, r.lengths, strict=True):
                into[to : to + n] = out_of[at : at + n]
            into[r.local_offsets[0]] ^= InMemory.spoils

        def close(self):
            pass

    monkeypatch.setitem(select.BACKENDS, "memory", InMemory)
    return InMemory


def random_side(rng, groups, dtype):
    layout = rng.choice(list(Layout))
    unit = 16 // dtype.element_bytes if layout is Layout.VECTORIZED_5D else 1
    ranks = [
        n for n in (1, 2, 3, 4, 6) if not groups[0].num_heads % n or not n % groups[0].num_heads
    ]
    return Geometry(unit * rng.choice([1, 2, 3, 4, 6, 16]), layout, dtype, groups).split(
        rng.choice(ranks)
    )


class Case:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        torch.manual_seed(seed)
        heads = rng.choice([1, 2, 3, 6])
        groups = tuple(
            CacheGroup(rng.randint(1, 2), heads, rng.choice([16, 32]), rng.choice([16, 48]), window)
            for window in range(rng.randint(1, 2))
        )
        dtypes = (
            rng.choices(list(KvDtype), k=2)
            if rng.random() < 0.4
            else [rng.choice(list(KvDtype))] * 2
        )
        sources, destinations = (random_side(rng, groups, dtype) for dtype in dtypes)
        plan = Plan(sources, sources if rng.random() < 0.1 else destinations, checksums=True)
        staged = not plan.can_be_direct or rng.random() < 0.4
        self.plan = replace(plan, staged=staged, piece_pages=rng.randint(1, 3))
        self.num_tokens = rng.randint(1, 120)
        self.scales = [
            [(rng.uniform(0.005, 2), rng.uniform(0.005, 2)) for _ in range(g.num_layers)]
            for g in groups
        ]
        choices = [
            TorchKernels(CPU, torch.float32),
            *(NativeKernels(n, 1) for n in instruction_sets()),
        ]
        self.kernels = rng.choice(choices)
        self.senders, self.source_pools, self.source_pages = self.side(self.plan.sources)
        self.readers, self.pools, self.pages = self.side(self.plan.destinations)
        # [group][K or V] is [layer, token, head, dim], as the source stores it.
        stored = TORCH_DTYPES[self.plan.source.dtype]
        self.values = [
            [
                (torch.randn(g.num_layers, self.num_tokens, heads, d) * 3).to(stored)
                for d in (g.key_dim, g.value_dim)
            ]
            for g in groups
        ]
        for pool in self.source_pools:
            for elements, at, values, _ in self.slots(pool, self.source_pages):
                elements[at] = values.view(elements.dtype)

    def side(self, geometries):
        needed = geometries[0].pages_for(self.num_tokens)
        pools = [KvPool(geometry, needed + 2, CPU, self.scales) for geometry in geometries]
        for pool in pools:
            for region in pool.regions:
                region.random_(0, 256)
        in_runs = self.rng.random() < 0.3
        pages = [self.rng.sample(range(needed + 2), needed) for _ in geometries[0].groups]
        wiring = Wiring(["memory"], Network(), STAGING_BYTES)
        movers = [
            Mover(rank, self.kernels, pool, wiring, Counter()) for rank, pool in enumerate(pools)
        ]
        return movers, pools, list(map(sorted, pages)) if in_runs else pages

    def slots(self, pool, pages):
        """For each K and V: the region as integers, and the indices, values and scales."""
        geometry = pool.geometry
        integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[geometry.dtype.element_bytes]
        for index, group in enumerate(geometry.groups):
            for half in (0, 1):
                at = element_indices(
                    geometry, group, not half, pages[index], range(self.num_tokens), group.heads
                )
                values = self.values[index][half][:, :, group.heads.start : group.heads.stop]
                scales = torch.tensor(self.scales[index])[:, half, None, None, None]
                yield pool.regions[index].view(integers), torch.from_numpy(at), values, scales

    def connect(self):
        endpoints = [mover.endpoint("memory") for mover in self.senders]
        for mover in self.readers:
            mover.connect("key", self.plan, endpoints, timeout_s=30)

    def hand_off(self):
        plan, computed = self.plan, 0
        sender = Sender(plan, self.source_pages, self.num_tokens, 0, hold_timeout_s=1)
        while computed < self.num_tokens:
            computed = min(self.num_tokens, computed + self.rng.randint(1, 70))
            sender.on_computed(computed, None, now=0)
            while piece := sender.next_piece():
                first, last = map(plan.destination.pages_for, (piece.start, piece.end))
                offsets = {
                    f"{side}_staging": 64 * self.rng.randrange(9)
                    for side in ("source", "destination")
                }
                piece = replace(
                    piece, destination_pages=[p[first:last] for p in self.pages], **offsets
                )
                sums = {
                    k: v for mover in self.senders for k, v in mover.prepare(plan, piece).items()
                }
                piece = replace(piece, checksums=[sums[route] for route in plan.routes])
                sender.announce(piece, now=0)
                for mover in self.readers:
                    mover.fetch("key", plan, piece)


@pytest.mark.parametrize("seed", range(400))
def test_the_destination_equals_the_reference_and_no_other_page_changes(seed, monkeypatch):
    if seed % 2:  # These pages are tiny, and would otherwise never be read into the pool.
        monkeypatch.setattr(planning, "RANGE_COST_BYTES", 0)
    case = Case(seed)
    before = [
        [region.clone() for region in pool.regions] for pool in case.source_pools + case.pools
    ]
    case.connect()
    case.hand_off()
    dtype = TORCH_DTYPES[case.plan.destination.dtype]
    for pool in case.pools:
        for elements, at, values, scales in case.slots(pool, case.pages):
            if values.dtype is not dtype:
                real = values.float() * (scales if values.dtype is FP8 else 1)
                values = ((real / scales).clamp(-448, 448) if dtype is FP8 else real).to(dtype)
            assert torch.equal(elements[at], values.view(elements.dtype))
    for pool, earlier in zip(case.source_pools + case.pools, before, strict=True):
        for group, region, old, pages in zip(
            pool.geometry.groups, pool.regions, earlier, case.pages, strict=True
        ):
            changed = (region != old).view(-1, pool.geometry.page_bytes(group)).any(1).nonzero()
            assert set(changed.flatten().tolist()) == (set(pages) if pool in case.pools else set())


@pytest.mark.parametrize("seed", range(40))
def test_one_wrong_bit_fails_the_checksum(seed, wire):
    case = Case(seed)
    case.connect()
    wire.spoils = True
    with pytest.raises(TransportError, match="checksum of tokens 0 to"):
        case.hand_off()


def test_a_test_read_that_returns_other_bytes_is_no_connection(wire):
    wire.spoils = True
    with pytest.raises(TransportError, match="the test read returned the wrong bytes"):
        Case(0).connect()


@pytest.mark.parametrize(
    "lie", [{"source_pages": [[999]]}, {"source_replica": 1}, {"source_staging": STAGING_BYTES}]
)
def test_a_piece_outside_the_peers_memory_is_not_read(lie):
    ranks = Geometry(4, Layout.NHD, KvDtype.FLOAT32, (CacheGroup(1, 1, 4, 4),)).split(1)
    plan = Plan(ranks, ranks, staged="source_staging" in lie)
    wiring, kernels = Wiring(["memory"], Network(), STAGING_BYTES), TorchKernels(CPU, torch.float32)
    source, reader = (Mover(0, kernels, KvPool(ranks[0], 2, CPU), wiring, Counter()) for _ in "ab")
    reader.connect("key", plan, [source.endpoint("memory")], timeout_s=30)
    with pytest.raises(TransportError, match=r"leave remote region|no link"):
        reader.fetch("key", plan, replace(Piece(0, 4, [[0]], [[0]]), **lie))


@pytest.mark.parametrize(
    ("heads", "sizes", "expected"),
    [
        (8, (4, 1), [(0, 0, 0, 2), (1, 0, 2, 2), (2, 0, 4, 2), (3, 0, 6, 2)]),
        (2, (1, 4), [(0, 0, 0, 1), (0, 1, 0, 1), (0, 2, 1, 1), (0, 3, 1, 1)]),
        (2, (4, 1), [(0, 0, 0, 1), (2, 0, 1, 1)]),
        (2, (4, 4), [(0, 0, 0, 1), (1, 1, 0, 1), (2, 2, 1, 1), (3, 3, 1, 1)]),
        (6, (3, 2), [(0, 0, 0, 2), (1, 0, 2, 1), (1, 1, 3, 1), (2, 1, 4, 2)]),
    ],
)
def test_each_rank_reads_its_own_heads_once(heads, sizes, expected):
    whole = Geometry(16, Layout.NHD, KvDtype.FLOAT32, (CacheGroup(1, heads, 8, 8),))
    routes = Plan(*map(whole.split, sizes)).routes
    assert [(r.source, r.destination, r.first_head, r.num_heads) for r in routes] == expected


@pytest.mark.parametrize("staged", [False, True])
def test_planning_runs_no_python_for_each_token_or_page(staged):
    whole = Geometry(16, Layout.NHD, KvDtype.BFLOAT16, (CacheGroup(2, 8, 128, 128),))
    plan = Plan(whole.split(1), replace(whole, page_size=24).split(4), staged)

    def lines_run(num_tokens):
        tables = (
            [np.arange(side.pages_for(num_tokens))[::-1].tolist()]
            for side in (whole, plan.destination)
        )
        piece, lines, tracer = Piece(0, num_tokens, *tables), [], sys.gettrace()

        def trace(*_):
            lines.append(1)
            return trace

        sys.settrace(trace)
        try:
            ranges = plan.ranges(plan.routes[0], piece)
        finally:
            sys.settrace(tracer)
        assert ranges.num_bytes >= num_tokens * whole.token_bytes // 4
        return len(lines)

    lines_run(16)  # Fills the plan's caches.
    assert lines_run(131072) == lines_run(1024)
