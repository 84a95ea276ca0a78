"""Keeps a request with many choices from slowing the steps that other requests share."""

from collections import Counter
from collections.abc import Callable, Collection

from pdmesh.engine.scheduler.sequence import Sequence, SequenceState


def choices_to_rest(
    admitted: list[Sequence], rows_beside: Callable[[int], int]
) -> Collection[Sequence]:
    """Returns the choices of the widest request that must sit out the next step.

    `rows_beside` says how many rows one request may add to a step that has this many of others.
    The choices that are furthest on rest, so they all take turns.
    """
    # A sequence that is still receiving may join while this step runs, and would wait for its end.
    active = [s for s in admitted if s.state is not SequenceState.READY and not s.awaits_mask]
    widths = Counter(sequence.request_id for sequence in active)
    if len(widths) in (1, len(active)):
        return ()
    ((widest, width),) = widths.most_common(1)
    choices = [
        sequence
        for sequence in active
        if sequence.request_id == widest and sequence.num_computed >= sequence.num_prompt_tokens
    ]
    choices.sort(key=lambda sequence: len(sequence.tokens) - sequence.num_prompt_tokens)
    return set(choices[rows_beside(len(active) - width) :])
