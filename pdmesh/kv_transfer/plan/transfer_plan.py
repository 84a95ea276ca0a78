"""What two workers agreed: how each of the decode worker's pools is filled."""

import dataclasses
from dataclasses import dataclass

from pdmesh.kv.geometry import Geometry
from pdmesh.kv_transfer.plan.pool_plan import PoolPlan
from pdmesh.v1.worker_pb2 import TransferTerms


@dataclass(frozen=True)
class TransferPlan:
    pool_plans: tuple[PoolPlan, ...]
    """A plan for each of the decode worker's pools, in order."""

    @property
    def sources(self) -> tuple[Geometry, ...]:
        return self.pool_plans[0].sources

    @property
    def destinations(self) -> tuple[Geometry, ...]:
        return self.pool_plans[0].destinations

    @property
    def terms(self) -> TransferTerms:
        return TransferTerms(
            converted=converts(self.sources, self.destinations),
            staged=any(pool_plan.staged for pool_plan in self.pool_plans),
            checksums=self.pool_plans[0].checksums,
            chunk_pages=[pool_plan.chunk_pages for pool_plan in self.pool_plans],
        )


def converts(sources: tuple[Geometry, ...], destinations: tuple[Geometry, ...]) -> bool:
    """Whether the two sides' geometries differ, apart from a draft group that decode lacks."""
    num_groups = len(destinations[0].groups)
    wanted = [dataclasses.replace(source, groups=source.groups[:num_groups]) for source in sources]
    return tuple(wanted) != destinations
