"""Shares out the prompt tokens of one step."""

from collections.abc import Iterable

from pdmesh.engine.scheduler.sequence import Sequence

SHORT_STEP_SHARE = 0.25
"""Prompts that pass a long one, and fill at most this share of a chunk, get a step without it."""


def fill_chunk(
    ranked: Iterable[Sequence], chunk_tokens: int, paced_tokens: int
) -> dict[Sequence, int]:
    """Returns the number of tokens for each prompt that gets any, best first.

    Paced prompts get at most `paced_tokens` between them.
    """
    chunk: dict[Sequence, int] = {}
    tokens_left = chunk_tokens
    for sequence in ranked:
        limit = min(tokens_left, paced_tokens) if sequence.is_paced else tokens_left
        num_tokens = min(sequence.prompt_tokens_pending, limit)
        if not num_tokens or sequence in chunk:
            continue
        is_slice = num_tokens < sequence.prompt_tokens_pending
        is_short_step = chunk_tokens - tokens_left <= SHORT_STEP_SHARE * chunk_tokens
        if is_slice and is_short_step and any(s.arrival > sequence.arrival for s in chunk):
            break
        chunk[sequence] = num_tokens
        tokens_left -= num_tokens
        if sequence.is_paced:
            paced_tokens -= num_tokens
        if not tokens_left:
            break
    return chunk
