"""Agreeing on a plan compiles every staging kernel that its handoffs will launch."""

import asyncio
import importlib.util
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from pdmesh.kv.geometry import CacheGroup, Geometry, GroupKind, KvDtype, Layout
from pdmesh.kv.memory import KvMemory
from pdmesh.kv_transfer.agent import TransferAgent
from pdmesh.kv_transfer.agent_client import AgentClient
from pdmesh.kv_transfer.connection import PeerConnection
from pdmesh.kv_transfer.pages import OwnPages
from pdmesh.kv_transfer.plan.chunk import Chunk
from pdmesh.kv_transfer.protocol import negotiation
from pdmesh.kv_transfer.replica import TransferReplica
from pdmesh.kv_transfer.server import HandoffServer
from pdmesh.kv_transfer.staging import StagingAllocator
from pdmesh.kv_transfer.transport.base import Network, TransportConfig
from pdmesh.rpc.ranks import LocalRank
from pdmesh.v1.worker_pb2 import STAGING_ALWAYS, WorkerInfo
from tests.support.needs import need

STAGING_BYTES = 1 << 20
NUM_PAGES = 9
GROUPS = (
    CacheGroup(2, 2, 32, 16),
    CacheGroup(1, 2, 16, 16, window=40),
    CacheGroup(2, 2, 200, 0, kind=GroupKind.STATE, dtype=KvDtype.FLOAT32),
)
PLAIN = Geometry(16, Layout.NHD, KvDtype.BFLOAT16, GROUPS)
PEERS = {
    "layout": (PLAIN.split(1), replace(PLAIN, page_size=8, layout=Layout.VECTORIZED_5D).split(1)),
    "ranks": (PLAIN.split(2), replace(PLAIN, layout=Layout.HND).split(1)),
    "fp8": (PLAIN.split(1), replace(PLAIN, page_size=32, dtype=KvDtype.FP8_E4M3).split(2)),
}


class Variants(set):
    """Stands in for a launch, and records the key under which Triton would cache the kernel."""

    def __call__(self, kernel, grid, *values, **sizes):
        from triton.backends.compiler import GPUTarget
        from triton.compiler import make_backend
        from triton.runtime.jit import JITFunction, create_function_from_signature

        if not isinstance(kernel, JITFunction):  # The interpreter keeps the function's options.
            kernel = JITFunction(kernel.fn, **kernel.kwargs)
        backend = make_backend(GPUTarget("cuda", 90, 32))
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        _, specialization, _ = bind(*values, **sizes)
        self.add((kernel.__name__, str(specialization)))


class Side:
    def __init__(self, geometries):
        from pdmesh.kernels.gpu.kernels import TritonKernels

        kernels = TritonKernels(torch.device("cpu"), torch.float32)
        self.variants = kernels.launch = Variants()
        self._copy_tokens = kernels.copy_tokens
        self.memories = [KvMemory(each, [NUM_PAGES] * 3, kernels.device) for each in geometries]
        self.touched = set()
        """The addresses of the buffers that the copies were given."""
        config = TransportConfig(["grpc"], Network(), STAGING_BYTES)
        ranks = []
        for rank, memory in enumerate(self.memories):
            agent = TransferAgent(rank, OwnPages(memory, self._copy), config, Counter())
            ranks.append(AgentClient(LocalRank(SimpleNamespace(agent=agent))))
        self.replica = TransferReplica(0, ranks, StagingAllocator(STAGING_BYTES))
        self.registered = {region.data_ptr() for each in self.memories for region in each.regions}
        self.info = WorkerInfo(
            num_replicas=1,
            transports=["grpc"],
            geometries=[each.to_proto() for each in geometries],
            policy={"staging_bytes": STAGING_BYTES, "staging": STAGING_ALWAYS},
        )

    def _copy(self, copies):
        for source, destination, _ in copies:
            self.touched |= {
                each.view.untyped_storage().data_ptr() for each in (source, destination)
            }
        self._copy_tokens(copies)


def chunks_of(pool_plan):
    """Yields chunks of several lengths, from several pages and places in the staging buffer."""
    page_size = pool_plan.destination.page_size
    spans = [(0, 1), (0, 16), (page_size, page_size + 1), (page_size, page_size + 35)]
    for number, (start, end) in enumerate([(0, 1)] * 2 if pool_plan.is_state else spans):
        num_source_pages = pool_plan.source.pages_for(end) - start // pool_plan.source.page_size
        source_pages = range(number, number + num_source_pages)
        pages = range(number, number + pool_plan.destination.pages_for(end - start))
        yield Chunk(pool_plan.pool, start, end, source_pages, pages, source_staging=number * 192)


@pytest.mark.parametrize("peers", PEERS)
async def test_a_handshake_compiles_every_variant_of_a_staged_handoff_and_touches_no_page(peers):
    need(importlib.util.find_spec("triton"), "the triton package")
    prefill, decode = map(Side, PEERS[peers])
    request = negotiation.handshake_request(decode.info, "", ["grpc"])
    reply = await HandoffServer(prefill.info, [prefill.replica], 30, None).handshake(request)
    plan = negotiation.agree(prefill.info, request)
    connection = PeerConnection([decode.replica], plan, "grpc")
    await connection.open(reply.agreement.endpoints, timeout_s=30)
    warmed = [set(side.variants) for side in (prefill, decode)]
    for side in (prefill, decode):
        assert not side.touched & side.registered
        side.variants.clear()

    for pool_plan in plan.pool_plans:
        for chunk in chunks_of(pool_plan):
            await asyncio.gather(
                *(each.prepare(pool_plan, chunk) for each in prefill.replica.ranks)
            )
            await connection.fetch(decode.replica, chunk, lambda: None)
    connection.close()
    assert [prefill.variants, decode.variants] == warmed
    for side in (prefill, decode):
        assert side.registered <= side.touched
