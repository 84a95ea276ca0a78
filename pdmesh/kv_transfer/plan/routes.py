"""Decides from which prefill rank each decode rank reads each of its KV heads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pdmesh.kv.geometry import Geometry, GroupKind


@dataclass(frozen=True)
class HeadRoute:
    """Consecutive heads of one cache group that one decode rank reads from one prefill rank."""

    group: int
    source: int
    """The prefill rank, counted within its replica."""
    destination: int
    """The decode rank, counted within its replica."""
    first_head: int
    """Heads are counted over the whole model, and not within a rank."""
    num_heads: int


def plan_routes(
    sources: Sequence[Geometry],
    destinations: Sequence[Geometry],
    groups: Sequence[int],
    broadcasts_latents: bool = True,
) -> list[HeadRoute]:
    """Returns the routes that fill these groups, ordered by decode rank, group and head.

    A chunk's checksums travel in this order. Raises ValueError if no prefill rank holds a head.
    """
    routes: list[HeadRoute] = []
    for destination, geometry in enumerate(destinations):
        for group in groups:
            wanted = geometry.groups[group]
            if wanted.kind is GroupKind.LATENT and destination > 0:
                # Every rank needs the whole latent. Rank 0 reads it for the others, or else they
                # all read the one block that is packed for rank 0.
                if not broadcasts_latents:
                    routes.append(HeadRoute(group, 0, destination, 0, wanted.num_heads))
                continue
            heads_by_source = [source.groups[group].heads for source in sources]
            routes += _routes_to(destination, group, wanted.heads, heads_by_source)
    return routes


def _routes_to(
    destination: int, group: int, wanted: range, heads_by_source: Sequence[range]
) -> Iterator[HeadRoute]:
    """Covers one decode rank's heads of one group, taking as many as it can from each source."""
    head = wanted.start
    while head < wanted.stop:
        holders = [rank for rank, heads in enumerate(heads_by_source) if head in heads]
        if not holders:
            raise ValueError(f"no prefill rank holds KV head {head}")
        # Where several prefill ranks hold the same head, the decode ranks spread over them.
        source = holders[destination % len(holders)]
        stop = min(heads_by_source[source].stop, wanted.stop)
        yield HeadRoute(group, source, destination, head, stop - head)
        head = stop
