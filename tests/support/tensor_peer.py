"""One end of a handoff, made of kv_transfer and a plain tensor.

    tensor_peer.py ROLE FOLDER TRANSPORT

Each end keeps its cache in FOLDER/ROLE.pt. Prefill describes itself in FOLDER/prefill.info.
"""

import asyncio
import os
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import grpc
import torch
from opentelemetry.trace import INVALID_SPAN

from pdmesh.kv.geometry import CacheGroup, Geometry, KvDtype, Layout
from pdmesh.kv.memory import KvMemory
from pdmesh.kv.views import copy_tokens
from pdmesh.kv_transfer.agent import TransferAgent
from pdmesh.kv_transfer.agent_client import AgentClient
from pdmesh.kv_transfer.client import IncomingHandoff, ReceiverConfig
from pdmesh.kv_transfer.handshake import shake_hands
from pdmesh.kv_transfer.interface import PrefillProgress, TransferStats
from pdmesh.kv_transfer.pages import OwnPages
from pdmesh.kv_transfer.protocol.receiver import Timeouts
from pdmesh.kv_transfer.replica import TransferReplica
from pdmesh.kv_transfer.server import HandoffServer
from pdmesh.kv_transfer.staging import StagingAllocator
from pdmesh.kv_transfer.transport.base import Network, TransportConfig
from pdmesh.rpc.ranks import LocalRank
from pdmesh.v1 import prefill_pb2_grpc
from pdmesh.v1.prefill_pb2 import OpenHandoff
from pdmesh.v1.sampling_pb2 import Token
from pdmesh.v1.worker_pb2 import WorkerInfo

GROUPS = (CacheGroup(num_layers=3, num_heads=2, key_dim=8, value_dim=8),)
GEOMETRIES = {
    "prefill": Geometry(4, Layout.NHD, KvDtype.FLOAT32, GROUPS),
    "decode": Geometry(6, Layout.HND, KvDtype.BFLOAT16, GROUPS),
}
PAGES = {"prefill": [5, 0, 3, 7, 2], "decode": [4, 1, 6]}
NUM_TOKENS = 17
FIRST_TOKEN = 42
STAGING_BYTES = 1 << 20
TIMEOUT_S = 60


def register(role, cache, transport):
    memory = KvMemory(GEOMETRIES[role], [len(cache)], cache.device, tensors=[cache])
    config = TransportConfig([transport], Network(), STAGING_BYTES)
    agent = TransferAgent(0, OwnPages(memory, copy_tokens), config, Counter())
    rank = AgentClient(LocalRank(SimpleNamespace(agent=agent)))
    info = WorkerInfo(
        id=role,
        num_replicas=1,
        transports=[transport],
        geometries=[GEOMETRIES[role].to_proto()],
        policy={"staging_bytes": STAGING_BYTES},
    )
    return info, TransferReplica(0, [rank], StagingAllocator(STAGING_BYTES))


async def serve(folder, info, replica):
    handoffs = HandoffServer(info, [replica], TIMEOUT_S, TransferStats())

    class Servicer(prefill_pb2_grpc.PrefillServicer):
        async def Handshake(self, request, context):
            return await handoffs.handshake(request)

        async def Prefill(self, requests, context):
            steps = asyncio.Queue()
            steps.put_nowait(PrefillProgress(10, None))
            steps.put_nowait(PrefillProgress(NUM_TOKENS, Token(id=FIRST_TOKEN)))
            source = SimpleNamespace(pages=[PAGES["prefill"]], num_cached=0, progress=steps.get)
            try:
                async with handoffs.accept(requests, context, lambda opening: None) as handoff:
                    await handoff.send(source, replica)
            finally:  # Decode hangs up once it has the confirmation, which can cancel this call.
                report_modules()

    server = grpc.aio.server()
    prefill_pb2_grpc.add_PrefillServicer_to_server(Servicer(), server)
    info.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    (folder / "prefill.info").write_bytes(info.SerializeToString())
    print("serving", flush=True)
    await server.wait_for_termination()


async def receive(folder, info, replica):
    async def on_first_token(first):
        print(f"first token {first.token.id}")
        return True

    prefill = WorkerInfo.FromString((folder / "prefill.info").read_bytes())
    async with grpc.aio.insecure_channel(prefill.address) as channel:
        paired = await shake_hands(channel, prefill, info, [replica], TIMEOUT_S, Counter())
        config = ReceiverConfig("decode", 100, Timeouts(TIMEOUT_S, TIMEOUT_S), TransferStats())
        handoff = IncomingHandoff(config, paired, asyncio.Future(), replica)
        destination = SimpleNamespace(pages=[PAGES["decode"]], from_tokens=[0])
        prompt = OpenHandoff(token_ids=range(NUM_TOKENS))
        await handoff.receive(prompt, destination, on_first_token, INVALID_SPAN)
    report_modules()


def report_modules():
    packages = {name.split(".")[1] for name in sys.modules if name.startswith("pdmesh.")}
    print("loaded:", *sorted(packages), flush=True)


if __name__ == "__main__":
    role = sys.argv[1]
    folder = Path(sys.argv[2])
    transport = sys.argv[3]
    cache = torch.load(folder / f"{role}.pt")
    run = serve if role == "prefill" else receive
    asyncio.run(run(folder, *register(role, cache, transport)))
    torch.save(cache, folder / f"{role}.pt")
    os._exit(0)  # The transports' threads never end.
