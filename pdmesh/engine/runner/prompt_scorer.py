"""Computes the logprobs of a prompt's own tokens."""

import torch
from torch import Tensor

from pdmesh.engine.runner.batch_sampler import score_batch
from pdmesh.engine.runner.sampler import score
from pdmesh.engine.scheduler.steps import SequenceInput
from pdmesh.kv.device import to_device
from pdmesh.models.interface import Model
from pdmesh.v1.sampling_pb2 import Token

ROWS_AT_ONCE = 64
"""Bounds the memory for logits, which take a whole vocabulary for each row."""


def score_prompt(
    model: Model, sequence: SequenceInput, hidden: Tensor, batched: bool
) -> list[Token | None]:
    """Scores the prompt tokens that the sequence's rows predict. `hidden` starts with those rows.

    Every rank must call this, since they compute the logits together. Only rank 0 gets scores.
    A row whose logits aren't finite has None for its score.
    """
    target_ids = sequence.token_ids[1:]
    if not sequence.sampling:
        target_ids = [*target_ids, sequence.next_token]
    num_top = sequence.num_scores or 0
    scores = []
    for start in range(0, len(target_ids), ROWS_AT_ONCE):
        ids = target_ids[start : start + ROWS_AT_ONCE]
        logits = model.logits(hidden[start : start + len(ids)])
        if logits is None:
            continue
        if batched:
            on_device = to_device(torch.tensor(ids), logits.device)
            scores += score_batch(logits, on_device, [num_top] * len(ids))
        else:
            scores += [score(row, id_, num_top) for row, id_ in zip(logits, ids, strict=True)]
    return scores
