"""One replica's share in handoffs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pdmesh.kv_transfer.interface import TransferRank
from pdmesh.kv_transfer.pacing import ReadPacer
from pdmesh.kv_transfer.staging import StagingAllocator


@dataclass(frozen=True)
class TransferReplica:
    """The ranks that hold one copy of the model, and so each prompt's KV between them."""

    index: int
    """The replica's place among its worker's replicas."""
    ranks: Sequence[TransferRank]
    staging: StagingAllocator
    pacer: ReadPacer = field(default_factory=ReadPacer)
