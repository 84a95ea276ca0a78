"""Measures each role's use: the share of the wall time that its workers spent in model steps."""

import asyncio
import statistics
from collections import defaultdict
from dataclasses import dataclass

from pydantic import BaseModel, ValidationError

from pdmesh.bench.load import now
from pdmesh.client.gateway import GatewayClient, GatewayError, Json

READ_TIMEOUT_S = 5.0


class WorkerReport(BaseModel):
    """The fields of a worker in `/mesh` that its use is computed from."""

    id: str
    incarnation: str
    role: str
    model: str
    state: str
    unused_reason: str | None = None
    busy_s: float | None = None
    prompt_tokens_computed: int = 0
    kv_bytes_received: int = 0

    def serves(self, model: str) -> bool:
        return self.model == model and self.state == "ready" and not self.unused_reason

    @property
    def counts_its_time(self) -> bool:
        """An earlier release's gateway leaves `busy_s` out, and its worker works with it at 0."""
        has_worked = self.prompt_tokens_computed or self.kv_bytes_received
        return self.busy_s is not None and (self.busy_s > 0 or not has_worked)


class MeshReport(BaseModel):
    workers: list[WorkerReport]


@dataclass(frozen=True)
class MeshSnapshot:
    read_at: float
    reports: list[Json]
    """The workers, as `/mesh` showed them."""

    def busy_s(self, model: str) -> dict[tuple[str, str, str], float]:
        """Returns the counter of each of the model's workers, by its id, incarnation and role."""
        return {
            (worker.id, worker.incarnation, worker.role): worker.busy_s or 0.0
            for worker in map(WorkerReport.model_validate, self.reports)
            if worker.serves(model) and worker.counts_its_time
        }


class MeshReader:
    """Reads `/mesh`. Other servers lack it, and a gateway with keys shows it only to an admin."""

    def __init__(self, gateway: GatewayClient) -> None:
        self._gateway = gateway
        self._is_offered: bool | None = None

    async def read(self) -> MeshSnapshot | None:
        """If the first read fails, the server isn't asked again."""
        if self._is_offered is False:
            return None
        read_at = now()
        try:
            async with asyncio.timeout(READ_TIMEOUT_S):
                mesh = await self._gateway.get("/mesh")
            MeshReport.model_validate(mesh)
        except (GatewayError, TimeoutError, TypeError, ValidationError):
            self._is_offered = bool(self._is_offered)
            return None
        self._is_offered = True
        return MeshSnapshot(read_at, mesh["workers"])


def role_use(before: MeshSnapshot, after: MeshSnapshot, model: str) -> dict[str, float]:
    """Averages each role's workers, without those that joined, left or switched in between."""
    wall_s = after.read_at - before.read_at
    earlier = before.busy_s(model)
    shares = defaultdict(list)
    for worker, busy_s in after.busy_s(model).items():
        if worker in earlier:
            _, _, role = worker
            # A step counts when it ends, so one that began before the first read can exceed 1.
            shares[role].append(min(1.0, (busy_s - earlier[worker]) / wall_s))
    return {role: statistics.fmean(of_role) for role, of_role in shares.items()}
