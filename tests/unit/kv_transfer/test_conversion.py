"""Any geometry to any other, through the real plans, packing and range checks, in memory."""

import pickle
import random
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from pdmesh.kernels.cpu.kernels import NativeKernels
from pdmesh.kernels.cpu.precision import instruction_sets
from pdmesh.kernels.reference.kernels import TorchKernels
from pdmesh.kv.geometry import CacheGroup, Geometry, GroupKind, KvDtype, Layout
from pdmesh.kv.memory import KvMemory
from pdmesh.kv.views import FP8, TORCH_DTYPES
from pdmesh.kv_transfer.agent import TransferAgent
from pdmesh.kv_transfer.pages import OwnPages
from pdmesh.kv_transfer.plan import pool_plan as planning
from pdmesh.kv_transfer.plan.pool_plan import Chunk, PoolPlan
from pdmesh.kv_transfer.plan.transfer_plan import TransferPlan
from pdmesh.kv_transfer.protocol.sender import Sender
from pdmesh.kv_transfer.transport import select
from pdmesh.kv_transfer.transport.base import Network, Transport, TransportConfig, TransportError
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
            self.local = local
            self.remote = remote

        def read(self, r):
            into = self.local[r.local_region].numpy()
            out_of = self.remote[r.remote_region].numpy()
            for at, to, n in zip(r.remote_offsets, r.local_offsets, r.lengths, strict=True):
                into[to : to + n] = out_of[at : at + n]
            into[r.local_offsets[0]] ^= InMemory.spoils

        def close(self):
            pass

    monkeypatch.setitem(select.BACKENDS, "memory", InMemory)
    return InMemory


def random_groups(rng, heads):
    def sizes():
        return rng.randint(1, 2), heads, rng.choice([16, 32]), rng.choice([16, 48])

    groups = [CacheGroup(*sizes())]
    if rng.random() < 0.2:
        groups = [CacheGroup(2, 1, 48, 32, kind=GroupKind.LATENT)]
    if rng.random() < 0.5:
        groups.append(CacheGroup(*sizes(), window=rng.randint(2, 60)))
    for _ in range(rng.choice([0, 0, 1, 2])):
        groups.append(CacheGroup(2, heads, rng.randint(1, 40), 0, kind=GroupKind.STATE))
    return groups


def random_side(rng, groups, heads, dtype):
    layout = rng.choice(list(Layout))
    unit = 16 // dtype.element_bytes if layout is Layout.VECTORIZED_5D else 1
    ranks = rng.choice([n for n in (1, 2, 3, 4, 6) if not heads % n or not n % heads])
    state_dtype = KvDtype.FLOAT32 if dtype is KvDtype.FP8_E4M3 else dtype
    groups = [replace(g, dtype=state_dtype) if g.kind is GroupKind.STATE else g for g in groups]
    page_size = unit * rng.choice([1, 2, 3, 4, 6, 16])
    return Geometry(page_size, layout, dtype, tuple(groups)).split(ranks)


class Case:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        torch.manual_seed(seed)
        heads = rng.choice([1, 2, 3, 6])
        groups = random_groups(rng, heads)
        draft = [replace(groups[0], num_layers=1, is_draft=True)] * (rng.random() < 0.3)
        dtypes = rng.choices(list(KvDtype), k=2)
        dtypes = dtypes if rng.random() < 0.4 else dtypes[:1] * 2
        sources = random_side(rng, groups + draft, heads, dtypes[0])
        destinations = random_side(rng, groups + draft * rng.randint(0, 1), heads, dtypes[1])
        destinations = sources if rng.random() < 0.1 else destinations
        pools = destinations[0].pools
        size = destinations[0].page_size
        pool_plans = [
            PoolPlan(sources, destinations, pool, checksums=True) for pool in range(len(pools))
        ]
        self.plan = TransferPlan(
            tuple(
                replace(
                    pool_plan,
                    staged=not pool_plan.can_be_direct or rng.random() < 0.4,
                    chunk_pages=rng.randint(1, 3),
                )
                for pool_plan in pool_plans
            )
        )
        self.num_tokens = length = rng.randint(1, 120)
        firsts = [max(p.first_live_token(length), rng.randint(-length, length - 1)) for p in pools]
        self.tokens = [
            range(1) if pool.is_state else range(first // size * size, length)
            for pool, first in zip(pools, firsts, strict=True)
        ]
        self.scales = [
            [(rng.uniform(0.005, 2), rng.uniform(0.005, 2)) for _ in range(g.num_layers)]
            for g in groups + draft
        ]
        choices = [
            TorchKernels(CPU, torch.float32),
            *(NativeKernels(n, 1) for n in instruction_sets()),
        ]
        self.kernels = rng.choice(choices)
        self.senders, self.source_pools, self.source_pages = self.side(sources)
        self.readers, self.pools, self.pages = self.side(destinations)
        # [group][K or V] is [layer, token, head, dim], as the source stores it.
        self.values = [
            [
                (torch.randn(g.num_layers, length, heads, d) * 3).to(
                    TORCH_DTYPES[g.dtype or dtypes[0]]
                )
                for d in g.stored_dims
            ]
            for g in sources[0].groups
        ]
        for pool in self.source_pools:
            for elements, at, values, *_ in self.slots(pool, self.source_pages):
                elements[at] = values.view(elements.dtype)

    def side(self, geometries):
        needed = [
            1 if p.is_state else geometries[0].pages_for(self.num_tokens)
            for p in geometries[0].pools
        ]
        pools = [KvMemory(g, [n + 2 for n in needed], CPU, self.scales) for g in geometries]
        for pool in pools:
            for region in pool.regions:
                region.random_(0, 256)
        in_runs = self.rng.random() < 0.3
        pages = [self.rng.sample(range(count + 2), count) for count in needed]
        transport_config = TransportConfig(["memory"], Network(), STAGING_BYTES)
        agents = [
            TransferAgent(
                rank, OwnPages(pool, self.kernels.copy_tokens), transport_config, Counter()
            )
            for rank, pool in enumerate(pools)
        ]
        return agents, pools, list(map(sorted, pages)) if in_runs else pages

    def groups(self, pool):
        """Yields the groups that the handoff reads or fills on this rank, with their pools."""
        for number, described in enumerate(pool.geometry.pools):
            for index in described.groups:
                is_latent = pool.geometry.groups[index].kind is GroupKind.LATENT
                if not (is_latent and pool in self.pools[1:]):
                    yield index, number

    def slots(self, pool, pages):
        """For each K and V: the region as integers, and the indices, values, scales and type."""
        for index, number in self.groups(pool):
            group = pool.geometry.groups[index]
            tokens = self.tokens[number]
            geometry = pool.geometry
            if group.kind is GroupKind.STATE:
                geometry = Geometry(1, Layout.NHD, group.dtype, (group,))
            integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[
                geometry.dtype.element_bytes
            ]
            for half, values in enumerate(self.values[index]):
                at = element_indices(geometry, group, not half, pages[number], tokens, group.heads)
                scales = torch.tensor(self.scales[index])[:, half, None, None, None]
                values = values[:, tokens][:, :, group.heads]
                dtype = TORCH_DTYPES[geometry.dtype]
                yield (
                    pool.regions[index].view(integers),
                    torch.from_numpy(at),
                    values,
                    scales,
                    dtype,
                )

    def connect(self):
        endpoints = [agent.endpoint("memory") for agent in self.senders]
        for agent in self.readers:
            agent.connect("key", self.plan, endpoints, timeout_s=30)

    def hand_off(self):
        from_tokens = [tokens.start for tokens in self.tokens]
        computed = 0
        sender = Sender(self.plan, self.source_pages, self.num_tokens, from_tokens, 1)
        while computed < self.num_tokens:
            computed = min(self.num_tokens, computed + self.rng.randint(1, 70))
            sender.on_computed(computed, None, now=0)
            while chunk := sender.next_chunk():
                pool_plan = self.plan.pool_plans[chunk.pool]
                first, last = map(pool_plan.destination.pages_for, (chunk.start, chunk.end))
                offsets = {
                    f"{side}_staging": 64 * self.rng.randrange(9)
                    for side in ("source", "destination")
                }
                chunk = replace(
                    chunk, destination_pages=self.pages[chunk.pool][first:last], **offsets
                )
                sums = {
                    k: v
                    for agent in self.senders
                    for k, v in agent.prepare(pool_plan, chunk).items()
                }
                chunk = replace(chunk, checksums=[sums[route] for route in pool_plan.routes])
                sender.announce(chunk, now=0)
                for agent in self.readers:
                    agent.fetch("key", pool_plan, chunk)


@pytest.mark.parametrize("seed", range(400))
def test_the_destination_equals_the_reference_and_no_other_page_changes(seed, monkeypatch):
    if seed % 2:  # These pages are tiny, and would otherwise never be read into the pool.
        monkeypatch.setattr(planning, "RANGE_COST_BYTES", 0)
    case = Case(seed)
    before = {p: [region.clone() for region in p.regions] for p in case.source_pools + case.pools}
    case.connect()
    case.hand_off()
    for pool in case.pools:
        for elements, at, values, scales, dtype in case.slots(pool, case.pages):
            if values.dtype is not dtype:
                real = values.float() * (scales if values.dtype is FP8 else 1)
                values = ((real / scales).clamp(-448, 448) if dtype is FP8 else real).to(dtype)
            assert torch.equal(elements[at], values.view(elements.dtype))
    for pool, earlier in before.items():
        filled = dict(case.groups(pool)) if pool in case.pools else {}
        for index, (region, old) in enumerate(zip(pool.regions, earlier, strict=True)):
            page_bytes = pool.geometry.page_bytes(pool.geometry.groups[index])
            expected = []
            if index in filled:
                first = case.tokens[filled[index]].start // pool.geometry.page_size
                expected = case.pages[filled[index]][first:]
            changed = (region != old).view(-1, page_bytes).any(1).nonzero()
            assert changed.flatten().tolist() == sorted(expected)


@pytest.mark.parametrize("seed", range(40))
def test_one_wrong_bit_fails_the_checksum(seed, wire):
    case = Case(seed)
    case.connect()
    wire.spoils = True
    with pytest.raises(TransportError, match="checksum of tokens"):
        case.hand_off()


def test_a_test_read_that_returns_other_bytes_is_no_connection(wire):
    wire.spoils = True
    with pytest.raises(TransportError, match="the test read returned the wrong bytes"):
        Case(0).connect()


@pytest.mark.parametrize(
    "lie", [{"source_pages": [999]}, {"source_replica": 1}, {"source_staging": STAGING_BYTES}]
)
def test_a_chunk_outside_the_peers_memory_is_not_read(lie):
    ranks = Geometry(4, Layout.NHD, KvDtype.FLOAT32, (CacheGroup(1, 1, 4, 4),)).split(1)
    pool_plan = PoolPlan(ranks, ranks, staged="source_staging" in lie)
    config = TransportConfig(["memory"], Network(), STAGING_BYTES)
    copy_tokens = TorchKernels(CPU, torch.float32).copy_tokens
    source, reader = (
        TransferAgent(0, OwnPages(KvMemory(ranks[0], [2], CPU), copy_tokens), config, Counter())
        for _ in "ab"
    )
    reader.connect("key", TransferPlan((pool_plan,)), [source.endpoint("memory")], timeout_s=30)
    with pytest.raises(TransportError, match=r"leave remote region|no link"):
        reader.fetch("key", pool_plan, replace(Chunk(0, 0, 4, [0], [0]), **lie))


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
    routes = PoolPlan(*map(whole.split, sizes)).routes
    assert [(r.source, r.destination, r.first_head, r.num_heads) for r in routes] == expected


def test_a_rank_builds_each_plan_once_however_often_it_is_sent():
    whole = Geometry(16, Layout.NHD, KvDtype.FLOAT32, (CacheGroup(1, 4, 8, 8),))
    pool_plan = PoolPlan(whole.split(1), whole.split(4), staged=True, chunk_pages=3)
    on_rank = pickle.loads(pickle.dumps(pool_plan))
    assert on_rank == pool_plan
    assert on_rank.routes == pool_plan.routes
    assert pickle.loads(pickle.dumps(pool_plan)) is on_rank
    other = replace(pool_plan, checksums=True)
    assert pickle.loads(pickle.dumps(other)) == other


@pytest.mark.parametrize("staged", [False, True])
def test_planning_runs_no_python_for_each_token_or_page(staged):
    whole = Geometry(16, Layout.NHD, KvDtype.BFLOAT16, (CacheGroup(2, 8, 128, 128),))
    pool_plan = PoolPlan(whole.split(1), replace(whole, page_size=24).split(4), staged=staged)

    def lines_run(num_tokens):
        tables = (
            np.arange(side.pages_for(num_tokens))[::-1].tolist()
            for side in (whole, pool_plan.destination)
        )
        chunk = Chunk(0, 0, num_tokens, *tables)
        lines = []
        tracer = sys.gettrace()

        def trace(*_):
            lines.append(1)
            return trace

        sys.settrace(trace)
        try:
            ranges = pool_plan.ranges(pool_plan.routes[0], chunk)
        finally:
            sys.settrace(tracer)
        assert ranges.num_bytes >= num_tokens * whole.token_bytes // 4
        return len(lines)

    lines_run(16)  # Fills the plan's caches.
    assert lines_run(131072) == lines_run(1024)
