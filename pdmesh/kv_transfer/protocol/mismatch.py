"""The reasons for which two workers can't pair."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pdmesh.v1.worker_pb2 import Mismatch


class MismatchError(Exception):
    def __init__(self, mismatches: Sequence[Mismatch]) -> None:
        super().__init__(", ".join(mismatch.field for mismatch in mismatches))
        self.mismatches = mismatches


class Comparison(NamedTuple):
    """A field of the handshake on each side, and what the operator should do if they differ."""

    field: str
    on_prefill: object
    on_decode: object
    remedy: str

    def to_mismatch(self) -> Mismatch:
        return Mismatch(
            field=self.field,
            prefill_value=str(self.on_prefill),
            decode_value=str(self.on_decode),
            remedy=self.remedy,
        )


def find_mismatches(comparisons: Iterable[Comparison]) -> list[Mismatch]:
    return [each.to_mismatch() for each in comparisons if each.on_prefill != each.on_decode]
