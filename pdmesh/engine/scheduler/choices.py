"""Keeps a request with many choices from slowing the steps that other requests share."""

from collections import Counter
from collections.abc import Callable, Collection

from pdmesh.engine.scheduler.sequence import Sequence, SequenceState


def choices_to_rest(
    admitted: list[Sequence], rows_beside: Callable[[int], int]
) -> Collection[Sequence]:
    """Returns the sequences that must sit out the next step, all from the request with the most.

    `rows_beside` says how many decode rows that request may have, given the number that the other
    requests have. The choices with the longest answers sit out, so they all take turns.
    """
    # A sequence that is still receiving may join while this step runs, and would wait for its end.
    active = [s for s in admitted if s.state is not SequenceState.READY and not s.awaits_mask]
    counts = Counter(sequence.request_id for sequence in active)
    if len(counts) in (1, len(active)):  # There is only one request, or none has several choices.
        return ()
    ((request_id, num_choices),) = counts.most_common(1)
    choices = [
        sequence
        for sequence in active
        if sequence.request_id == request_id and sequence.num_computed >= sequence.num_prompt_tokens
    ]
    choices.sort(key=lambda sequence: len(sequence.tokens) - sequence.num_prompt_tokens)
    return set(choices[rows_beside(len(active) - num_choices) :])
