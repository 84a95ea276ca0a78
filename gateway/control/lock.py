"""Lets only one gateway at a time change a model's workers."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import grpc

from pdmesh.errors import Code, RequestError
from pdmesh.rpc.credentials import ClusterCredentials
from pdmesh.v1.bootstrap_pb2 import LockRequest
from pdmesh.v1.bootstrap_pb2_grpc import BootstrapStub

LOCK_TIMEOUT_S = 30.0


@dataclass(frozen=True)
class ChangeLock:
    """The bootstrap keeps the lock. A worker that switched without it could not register again."""

    bootstrap: str
    credentials: ClusterCredentials

    @asynccontextmanager
    async def held(self, model_name: str) -> AsyncIterator[None]:
        async with self.credentials.channel(self.bootstrap) as channel:
            call = BootstrapStub(channel).Lock(LockRequest(name=model_name))
            try:
                async with asyncio.timeout(LOCK_TIMEOUT_S):
                    await call.read()
            except TimeoutError:
                reason = (
                    "another change to these workers is still under way, or the bootstrap hangs"
                )
                raise RequestError(Code.UNAVAILABLE, reason) from None
            except grpc.aio.AioRpcError as error:
                is_old = error.code() is grpc.StatusCode.UNIMPLEMENTED
                cause = "it is of an older release" if is_old else error.details()
                reason = f"a change needs the bootstrap at {self.bootstrap}: {cause}"
                raise RequestError(Code.UNAVAILABLE, reason) from None
            yield
