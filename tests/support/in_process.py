"""Real workers of one rank, with real gRPC between them, on the test's own event loop.

They start in a moment, since torch is already loaded, and a test can look inside them.
"""

import asyncio
import contextlib
import uuid

import grpc
from pdmesh.services.decode.service import DecodeWorker
from pdmesh.services.prefill.service import PrefillWorker

from pdmesh.config.settings import DecodeSettings, PrefillSettings
from pdmesh.v1.decode_pb2 import DecodeGenerateRequest
from pdmesh.v1.decode_pb2_grpc import DecodeStub
from pdmesh.v1.worker_pb2 import WORKER_STATE_READY


async def until(probe):
    async with asyncio.timeout(20):
        while not probe():
            await asyncio.sleep(0.005)


class Pair(contextlib.AsyncExitStack):
    """With no settings for prefill, a decode worker alone."""

    def __init__(self, bootstrap, model, prefill, decode):
        super().__init__()
        self._roles = prefill, decode
        self._common = {"bootstrap": bootstrap, "model": str(model), "revision": uuid.uuid4().hex}
        self._common |= {"transport": "grpc", "num_threads": 1, "staging_buffer_mb": 1}

    async def _start(self, worker, is_ready):
        task = asyncio.create_task(worker.run())
        self.push_async_callback(asyncio.wait, [task])
        self.callback(task.cancel)
        await until(
            lambda: task.done() or (worker.status.state == WORKER_STATE_READY and is_ready())
        )
        assert not task.done(), task.result()
        return worker

    async def __aenter__(self):
        prefill, decode = self._roles
        self.prefill = None
        if prefill is not None:
            worker = PrefillWorker(PrefillSettings(worker_id="prefill", **self._common | prefill))
            self.prefill = await self._start(worker, lambda: True)
        worker = DecodeWorker(DecodeSettings(worker_id="decode", **self._common | decode))
        self.decode = await self._start(
            worker, lambda: not self.prefill or worker.status.established
        )
        channel = await self.enter_async_context(grpc.aio.insecure_channel(worker.info.address))
        self._stub = DecodeStub(channel)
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
        """The tokens, with their logprobs, all asked for at once."""
        replies = await asyncio.gather(*(self.replies(p, *arguments, **options) for p in prompts))
        return [[reply.token for reply in own] for own in replies]

    @property
    def status(self):
        return self.decode.record().status

    async def at_baseline(self):
        def is_idle(worker):
            status = worker.record().status
            return not (
                status.requests_active
                + status.pages_in_use
                + status.pages_quarantined
                + status.staging_bytes_in_use
            )

        await until(lambda: all(map(is_idle, filter(None, (self.prefill, self.decode)))))
        assert not self.status.handoffs_failed
