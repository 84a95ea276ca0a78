"""Puts a simulated mesh behind a gateway's client, so that the real benchmark runs against it."""

import asyncio
from collections.abc import AsyncIterator

from pdmesh.client.gateway import GatewayClient, GatewayError, Json
from pdmesh.simulator.mesh import SimulatedMesh
from pdmesh.simulator.worker import KERNELS, SimulatedWorker

TOKEN_EVENT: Json = {"choices": [{}]}
COUNTERS = (
    "pages_total",
    "requests_running_peak",
    "requests_retracted",
    "prompt_tokens_computed",
    "prompt_tokens_cached",
    "busy_s",
)


class SimulatedClient(GatewayClient):
    """It has the two routes that a benchmark uses, with the fields that a benchmark reads."""

    def __init__(self, mesh: SimulatedMesh) -> None:
        super().__init__("simulated")
        self._mesh = mesh

    async def get(self, path: str) -> Json:
        if path != "/mesh":
            raise GatewayError(f"a simulated gateway has no {path}")
        return {"workers": list(map(_describe, self._mesh.workers.values()))}

    async def stream(self, path: str, body: Json) -> AsyncIterator[Json]:
        events: asyncio.Queue[Json | None] = asyncio.Queue()
        generating = asyncio.create_task(
            self._mesh.generate(
                body["prompt"], body["max_tokens"], lambda: events.put_nowait(TOKEN_EVENT)
            )
        )
        generating.add_done_callback(lambda _: events.put_nowait(None))
        while event := await events.get():
            yield event
        answer = generating.result()
        if answer.error:
            raise GatewayError(str(answer.error))
        yield {"choices": [], "usage": {"completion_tokens": len(answer.timing.arrivals)}}


def _describe(worker: SimulatedWorker) -> Json:
    settings = worker.spec.settings
    status = worker.status.load()
    return {
        "id": worker.id,
        "role": worker.role,
        "state": "ready" if worker.is_ready else "switching",
        "model": settings.model_name,
        "incarnation": worker.incarnation,
        "context_length": worker.spec.context_length,
        "kernels": KERNELS,
        "num_threads": settings.num_threads,
        "num_replicas": 1,
        "ranks_per_replica": settings.num_ranks,
        **{name: getattr(status, name) for name in COUNTERS},
    }
