"""Chooses the sequence that gives up its pages when another needs one.

Sequences are ranked by seniority, and only a junior one is retracted for a senior one. So the most
senior sequence always makes progress.
"""

from collections import Counter

from pdmesh.engine.request import RequestKind
from pdmesh.engine.scheduler.sequence import Sequence, SequenceState


def choose_victim(needy: Sequence, admitted: list[Sequence]) -> Sequence | None:
    """Returns the most junior of the READY sequences and the running ones junior to `needy`."""
    is_junior = True
    for sequence in reversed(_by_seniority(admitted)):
        if sequence is needy:
            is_junior = False
        # A peer may be reading the pages of a SENT sequence.
        is_running = (
            sequence.state is SequenceState.RUNNING and sequence.kind is not RequestKind.SENT
        )
        if sequence.state is SequenceState.READY or (is_junior and is_running):
            return sequence
    return None


def _by_seniority(admitted: list[Sequence]) -> list[Sequence]:
    """Each tenant's first sequence, by priority and age, is senior to every tenant's second."""
    num_seen: Counter[str] = Counter()
    place_in_tenant = {}
    for sequence in sorted(admitted, key=lambda each: (each.priority, each.arrival)):
        place_in_tenant[sequence] = num_seen[sequence.tenant]
        num_seen[sequence.tenant] += 1
    return sorted(admitted, key=lambda each: (place_in_tenant[each], each.arrival))
