"""Puts a simulated mesh behind a gateway's client, so that the real benchmark runs against it."""

from pdmesh.bench.load import Timing
from pdmesh.client.gateway import GatewayClient, GatewayError, Json
from pdmesh.simulator.mesh import SimulatedMesh
from pdmesh.simulator.worker import KERNELS, SimulatedWorker

COUNTERS = (
    "pages_total",
    "requests_running_peak",
    "requests_retracted",
    "prompt_tokens_computed",
    "prompt_tokens_cached",
    "busy_s",
)


class SimulatedClient(GatewayClient):
    """Its one route is `/mesh`, with the fields that a result needs."""

    def __init__(self, mesh: SimulatedMesh) -> None:
        super().__init__("simulated")
        self._mesh = mesh

    async def get(self, path: str) -> Json:
        if path != "/mesh":
            raise GatewayError(f"a simulated gateway has no {path}")
        return {"workers": list(map(_describe, self._mesh.workers.values()))}

    async def send(self, prompt: list[int], output_len: int) -> Timing:
        """Stands in for the load generator's request."""
        answer = await self._mesh.generate(prompt, output_len)
        if answer.error:
            raise GatewayError(str(answer.error))
        return answer.timing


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
