"""A channel that has been closed refuses calls, and never crashes its process."""

import os
import subprocess
import sys

# With these settings glibc overwrites all memory that is freed, so any later use of it crashes.
POISON_FREED_MEMORY = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.perturb=165"}

CALL_AFTER_CLOSING = """
import asyncio

import grpc

from pdmesh.rpc.credentials import ClusterCredentials
from pdmesh.v1.prefill_pb2_grpc import PrefillStub
from pdmesh.v1.worker_pb2 import DescribeRequest
from pdmesh.v1.worker_pb2_grpc import WorkerStub


async def main():
    for token in ("", "secret"):
        channel = ClusterCredentials(token).channel("127.0.0.1:18102")
        await channel.close()
        PrefillStub(channel)  # It has a two-way stream, which WorkerStub lacks.
        try:
            WorkerStub(channel).Describe(DescribeRequest())
        except grpc.aio.UsageError:
            print("refused")


asyncio.run(main())
"""


def test_a_stub_made_on_a_closed_channel_refuses_calls_and_uses_no_freed_memory():
    command = [sys.executable, "-c", CALL_AFTER_CLOSING]
    ran = subprocess.run(command, env=os.environ | POISON_FREED_MEMORY, capture_output=True)
    assert (ran.returncode, ran.stdout.split()) == (0, [b"refused", b"refused"]), ran.stderr
