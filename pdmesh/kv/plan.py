"""What two workers agreed: how each of the decode worker's pools is filled."""

import dataclasses
from dataclasses import dataclass

from pdmesh.kv.geometry import Geometry
from pdmesh.kv.leg import Leg
from pdmesh.v1.worker_pb2 import TransferTerms


@dataclass(frozen=True)
class Plan:
    legs: tuple[Leg, ...]
    """One for each pool."""

    @property
    def sources(self) -> tuple[Geometry, ...]:
        return self.legs[0].sources

    @property
    def destinations(self) -> tuple[Geometry, ...]:
        return self.legs[0].destinations

    @property
    def terms(self) -> TransferTerms:
        return TransferTerms(
            converted=converts(self.sources, self.destinations),
            staged=any(leg.staged for leg in self.legs),
            checksums=self.legs[0].checksums,
            chunk_pages=[leg.piece_pages for leg in self.legs],
        )


def converts(sources: tuple[Geometry, ...], destinations: tuple[Geometry, ...]) -> bool:
    """A draft group that the destination doesn't want makes no difference."""
    count = len(destinations[0].groups)
    return tuple(dataclasses.replace(g, groups=g.groups[:count]) for g in sources) != destinations
