"""Real workers of one rank, with real gRPC between them, on the test's own event loop.

They start in a moment, since torch is already loaded, and a test can look inside them.
"""

import asyncio
import contextlib
import uuid

import grpc

from pdmesh.config.settings import DecodeSettings, PrefillSettings
from pdmesh.engine.builtin import BuiltinEngine
from pdmesh.v1.decode_pb2 import DecodeGenerateRequest
from pdmesh.v1.decode_pb2_grpc import DecodeStub
from pdmesh.v1.worker_pb2 import WORKER_STATE_READY, FlushCacheRequest
from pdmesh.v1.worker_pb2_grpc import WorkerStub
from pdmesh.worker.role import load_role
from pdmesh.worker.server import Worker


async def until(probe):
    async with asyncio.timeout(20):
        while not probe():
            await asyncio.sleep(0.005)


class ObservedEngine(BuiltinEngine):
    async def run(self, loaded):
        self.loaded = loaded
        await super().run(loaded)


class InProcessWorker(Worker):
    def __init__(self, role, settings):
        def make_engine(*arguments):
            self.engine = ObservedEngine(*arguments)
            return self.engine

        super().__init__(settings, load_role(role), make_engine, asyncio.Event())

    @property
    def replica(self):
        (replica,) = self.engine.loaded.result().replicas
        return replica

    @property
    def scheduler(self):
        return self.replica.core.scheduler

    async def flush_cache(self):
        async with grpc.aio.insecure_channel(self.info.address) as channel:
            await WorkerStub(channel).FlushCache(FlushCacheRequest())


class Pair(contextlib.AsyncExitStack):
    """A prefill and a decode worker. With None for prefill's settings, decode runs alone."""

    def __init__(self, bootstrap, model, prefill, decode):
        super().__init__()
        self._prefill_settings = prefill
        self._decode_settings = decode
        self._common = {"bootstrap": bootstrap, "model": str(model), "revision": uuid.uuid4().hex}
        self._common |= {"transport": "grpc", "num_threads": 1, "staging_buffer_mb": 1}

    async def _start(self, role, settings_class, settings):
        worker = InProcessWorker(role, settings_class(worker_id=role, **self._common | settings))
        task = asyncio.create_task(worker.run())
        self.push_async_callback(asyncio.wait, [task])
        self.callback(task.cancel)

        def can_serve():
            is_paired = self.prefill is None or worker.lifecycle.established
            return worker.lifecycle.state == WORKER_STATE_READY and is_paired

        await until(lambda: task.done() or can_serve())
        assert not task.done(), task.result()
        return worker

    async def __aenter__(self):
        self.prefill = None
        if self._prefill_settings is not None:
            self.prefill = await self._start("prefill", PrefillSettings, self._prefill_settings)
        self.decode = await self._start("decode", DecodeSettings, self._decode_settings)
        channel = grpc.aio.insecure_channel(self.decode.info.address)
        self._stub = DecodeStub(await self.enter_async_context(channel))
        return self

    def call(self, prompt, count, sampling=None, choice=None, **options):
        if self.prefill:
            options["prefills"] = [{"incarnation": self.prefill.info.incarnation, **(choice or {})}]
        else:
            options["local_prefill"] = "LOCAL_PREFILL_FALLBACK"
        sampling = {"logprobs": 1, **(sampling or {})}
        request = DecodeGenerateRequest(
            token_ids=prompt, max_tokens=count, sampling=sampling, **options
        )
        return self._stub.Generate(request, timeout=100)

    async def replies(self, *arguments, **options):
        return [reply async for reply in self.call(*arguments, **options)]

    async def answers(self, prompts, *arguments, **options):
        """Sends all the prompts at once, and returns each answer's tokens with their logprobs."""
        replies = await asyncio.gather(*(self.replies(p, *arguments, **options) for p in prompts))
        return [[reply.token for reply in own] for own in replies]

    @property
    def status(self):
        return self.decode.status.load()

    async def at_baseline(self):
        """Waits until neither worker holds anything, and checks that no handoff failed."""

        def is_idle(worker):
            status = worker.status.load()
            return not (
                status.requests_active
                or status.pages_in_use
                or status.pages_quarantined
                or status.staging_bytes_in_use
            )

        await until(lambda: all(map(is_idle, filter(None, (self.prefill, self.decode)))))
        assert not self.status.handoffs_failed
