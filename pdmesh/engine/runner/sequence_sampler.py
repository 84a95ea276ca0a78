"""Samples each sequence's tokens from a step's logits, and verifies its draft tokens.

A draft token is accepted if it is the token that sampling gives at its position. So speculation
never changes an answer.
"""

from collections.abc import Iterable, Iterator
from itertools import islice

import torch
from torch import Tensor

from pdmesh.engine.runner.batch_sampler import Draw, sample_batch
from pdmesh.engine.runner.sampler import sample
from pdmesh.engine.scheduler.steps import SequenceInput, SequenceOutput
from pdmesh.sampling.masks import unpack_mask
from pdmesh.sampling.params import SamplingParams
from pdmesh.v1.sampling_pb2 import Token

GREEDY = SamplingParams()


def sample_sequences(
    logits: Tensor, sequences: list[SequenceInput], outputs: list[SequenceOutput], batched: bool
) -> None:
    """Gives each output its accepted draft tokens and one more token.

    For each sequence in turn, `logits` has one row, and one more for each draft token. A chunk
    that doesn't end its prompt has a row too, which is only checked: masked attention multiplies a
    NaN by zero, so one spoils the KV of earlier tokens, which other prompts may share.
    """
    deferred: list[tuple[SequenceInput, SequenceOutput, int]] = []
    deferred_draws: list[Draw] = []
    first_row = 0
    for sequence, output in zip(sequences, outputs, strict=True):
        draws = _draws(sequence, first_row, vocab_size=logits.shape[1])
        first_row += sequence.span.num_draft_tokens + 1
        if batched:
            own_draws = list(draws)
            deferred.append((sequence, output, len(own_draws)))
            deferred_draws += own_draws
        else:
            # This is lazy, so the rows after a rejected draft token are never sampled.
            _accept((sample_row(logits, draw) for draw in draws), sequence, output)
    tokens = iter(sample_batch(logits, deferred_draws))
    for sequence, output, num_draws in deferred:
        _accept(list(islice(tokens, num_draws)), sequence, output)


def _draws(sequence: SequenceInput, first_row: int, vocab_size: int) -> Iterator[Draw]:
    """Yields a draw for each row, which assumes that the draft tokens before it are accepted."""
    sampling = sequence.sampling or GREEDY
    history = sequence.history
    first_position = sequence.span.end - sequence.span.num_draft_tokens
    for offset, draft_token in enumerate([*sequence.draft_tokens, None]):
        allowed = unpack_mask(sequence.masks[offset], vocab_size) if sampling.grammar else None
        yield Draw(first_row + offset, sampling, first_position + offset, history, allowed)
        if history and draft_token is not None:
            history = [*history, draft_token]


def sample_row(logits: Tensor, draw: Draw) -> Token | None:
    allowed = None if draw.allowed is None else torch.from_numpy(draw.allowed)
    return sample(logits[draw.row], draw.sampling, draw.position, draw.history, allowed)


def _accept(
    tokens: Iterable[Token | None], sequence: SequenceInput, output: SequenceOutput
) -> None:
    """Keeps the tokens up to and including the first that differs from its draft token.

    If the logits after an accepted draft token aren't finite, the next step reports that.
    """
    for token, draft_token in zip(tokens, [*sequence.draft_tokens, None], strict=False):
        if token is None:
            break
        output.tokens.append(token)
        if token.id != draft_token:
            break
    if not output.tokens:
        output.tokens.append(Token())
        output.is_non_finite = True
    if not sequence.sampling:
        output.tokens.clear()
