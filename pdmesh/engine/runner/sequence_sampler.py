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
from pdmesh.sampling.grammars import GrammarError, Grammars
from pdmesh.v1.sampling_pb2 import Token


class SequenceSampler:
    def __init__(self, grammars: Grammars, batched: bool) -> None:
        self._grammars = grammars
        self._batched = batched

    def sample(self, logits: Tensor, sequences: list[tuple[SequenceInput, SequenceOutput]]) -> None:
        """Gives each output its accepted draft tokens and one more token, or a grammar's error.

        For each sequence in turn, `logits` has one row, and one more for each draft token.
        """
        deferred: list[tuple[SequenceInput, SequenceOutput, int]] = []
        deferred_draws: list[Draw] = []
        first_row = 0
        for sequence, output in sequences:
            draws = self._draws(sequence, first_row)
            first_row += sequence.span.num_draft_tokens + 1
            try:
                if self._batched:
                    own_draws = list(draws)
                    deferred.append((sequence, output, len(own_draws)))
                    deferred_draws += own_draws
                else:
                    # This is lazy, so the rows after a rejected draft token are never sampled.
                    lazy_tokens = (_sample_row(logits, draw) for draw in draws)
                    output.tokens = _until_rejection(lazy_tokens, sequence.draft_tokens)
            except GrammarError as error:
                output.tokens = [Token()]
                output.error = str(error)
        tokens = iter(sample_batch(logits, deferred_draws))
        for sequence, output, num_draws in deferred:
            own_tokens = list(islice(tokens, num_draws))
            output.tokens = _until_rejection(own_tokens, sequence.draft_tokens)

    def _draws(self, sequence: SequenceInput, first_row: int) -> Iterator[Draw]:
        """Yields a draw for each row, which assumes that the draft tokens before it are accepted.

        It ends early at a draft token that the grammar forbids.
        """
        sampling = sequence.sampling
        assert sampling
        history = sequence.history
        allowed = None
        first_position = sequence.span.end - sequence.span.num_draft_tokens
        for offset, draft_token in enumerate([*sequence.draft_tokens, None]):
            if sampling.grammar:
                answer = history[sampling.answer_start :]
                try:
                    allowed = self._grammars.allowed(sequence.key, sampling.grammar, answer)
                except GrammarError:
                    if offset > 0:
                        return  # If the draft token is accepted, the next step reports the error.
                    raise
            yield Draw(first_row + offset, sampling, first_position + offset, history, allowed)
            if draft_token is None or (allowed is not None and not allowed[draft_token]):
                return
            if history:
                history = [*history, draft_token]


def _sample_row(logits: Tensor, draw: Draw) -> Token:
    allowed = None if draw.allowed is None else torch.from_numpy(draw.allowed)
    return sample(logits[draw.row], draw.sampling, draw.position, draw.history, allowed)


def _until_rejection(tokens: Iterable[Token], draft_tokens: list[int]) -> list[Token]:
    """Returns the tokens up to and including the first that differs from its draft token."""
    kept = []
    for token, draft_token in zip(tokens, [*draft_tokens, None], strict=False):
        kept.append(token)
        if token.id != draft_token:
            break
    return kept
