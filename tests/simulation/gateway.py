"""The gateway's real routing, admission and failover, without its servers or its tokenizer."""

import contextlib

from opentelemetry.trace import INVALID_SPAN
from pdmesh.gateway.admission import Admission
from pdmesh.gateway.control.lock import ChangeLock
from pdmesh.gateway.control.switching import switch_role
from pdmesh.gateway.routing.router import Router
from pdmesh.gateway.streaming import failover
from pdmesh.gateway.telemetry.metrics import Metrics, ModelMetrics
from pdmesh.gateway.telemetry.timelines import Timeline

from pdmesh.errors import RequestError
from pdmesh.membership.registry import WorkerRegistry
from pdmesh.rpc.credentials import ClusterCredentials
from pdmesh.rpc.options import Heartbeat
from pdmesh.tasks import together

METRICS = ModelMetrics(Metrics(), "simulated")


class Gateway:
    def __init__(self, settings, vocab_size, counts):
        """Each request's failovers are added to `counts`, by their cause."""
        self._settings = settings
        self._vocab_size = vocab_size
        self._counts = counts
        self._router = Router(settings, tokenizer_digest="")
        self._admission = Admission([self._router])

    async def run(self, bootstrap, handover_pause_s):
        async def watch_caches():
            while await self._router.changed.wait():
                self._router.changed.clear()
                self._router.watch_caches()

        self._lock = ChangeLock(bootstrap, ClusterCredentials())
        heartbeat = Heartbeat(self._settings.heartbeat_s, self._settings.heartbeat_timeout_s)
        registry = WorkerRegistry(
            bootstrap, ClusterCredentials(), heartbeat, self._router.on_worker, follows_loads=True
        )
        await together(
            registry.run(), watch_caches(), self._admission.run_handovers(handover_pause_s)
        )

    async def switch(self, name):
        """Returns whether the worker now serves the other role. Faults may well prevent that."""
        for worker in list(self._router.workers.values()):
            if worker.id == name and worker.is_usable:
                with contextlib.suppress(RequestError):
                    await switch_role(self._router, self._lock, worker, "the schedule says so")
                    return True
        return False

    async def generate(self, request, prompt, on_token):
        timeline = Timeline(METRICS)
        stream = failover.FailoverStream(
            self._router, self._settings, request, prompt, self._vocab_size, INVALID_SPAN, timeline
        )
        try:
            with self._admission.tracking(stream):
                async with contextlib.aclosing(stream.tokens()) as replies:
                    async for reply in replies:
                        on_token(reply.token.id)
        finally:
            self._counts.update(timeline.describe()["failovers"])

    def routes_to(self, incarnation, num_prefills):
        """Whether the worker is usable and, if it decodes, paired with every prefill worker."""
        worker = self._router.workers.get(incarnation)
        if not (worker and worker.is_usable):
            return False
        paired = self._router.snapshot.paired_prefills(worker)
        return not worker.is_decode or len(paired) == num_prefills

    @property
    def is_idle(self):
        workers = self._router.workers.values()
        return not any(replica.sent_load for worker in workers for replica in worker.replicas)


def forgets_the_answer_so_far(*arguments, real=failover.request_for_attempt):
    message = real(*arguments)
    message.ClearField("answer_token_ids")
    return message


RESTARTED_ANSWER_BUG = failover, "request_for_attempt", forgets_the_answer_so_far
"""test_simulation.py patches this in, to see that the simulation notices it."""
