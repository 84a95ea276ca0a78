"""Samples a token from one row of logits. It depends on the seed and the tokens before it too."""

import hashlib
import math
import struct
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pdmesh.sampling.params import SamplingParams
from pdmesh.v1.sampling_pb2 import Token, TokenLogprob

# Sorting a vocabulary costs a third of a small model's step. This many tokens usually hold top-p.
FIRST_CANDIDATES = 256
CANDIDATE_GROWTH = 16
DOUBLE_PRECISION_BITS = 53


def uniform(seed: int, position: int) -> float:
    """Returns a number in [0, 1) that is the same on every machine."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=8).digest()
    top_bits = int.from_bytes(digest, "little") >> (64 - DOUBLE_PRECISION_BITS)
    return top_bits / (1 << DOUBLE_PRECISION_BITS)


def sample(
    logits: Tensor,
    sampling: SamplingParams,
    position: int,
    history: Sequence[int] = (),
    allowed: Tensor | None = None,
) -> Token | None:
    """Returns None if the logits aren't finite. `allowed` is a grammar's mask."""
    if not _is_finite(logits):
        return None
    adjusted = _apply_penalties_and_bias(logits, sampling, history)
    if allowed is not None:
        adjusted = adjusted.masked_fill(~allowed.to(logits.device), -torch.inf)
    if withheld_ids := sampling.withheld_at(position):
        adjusted = withhold(adjusted, torch.tensor(withheld_ids, device=logits.device))
    id_ = _random_id(adjusted, sampling, position) if sampling.temperature else _greedy_id(adjusted)
    return Token(id=id_) if sampling.logprobs is None else score(logits, id_, sampling.logprobs)


def score(logits: Tensor, token_id: int, num_top: int) -> Token | None:
    """Returns the token with its logprob, and with those of the `num_top` likeliest tokens.

    It returns None if the logits aren't finite.
    """
    if not _is_finite(logits):
        return None
    logprobs = logits.float().log_softmax(0)
    top_logprobs, top_ids = logprobs.topk(min(num_top, len(logits)))
    pairs = zip(top_ids.tolist(), top_logprobs.tolist(), strict=True)
    top = [TokenLogprob(id=id_, logprob=logprob) for id_, logprob in pairs]
    return Token(id=token_id, logprob=float(logprobs[token_id]), top=top)


def withhold(logits: Tensor, flat_indices: Tensor) -> Tensor:
    """Returns the logits with these ruled out, except in a row that would then have no token."""
    rest = logits.flatten().index_fill(0, flat_indices, -torch.inf).view(logits.shape)
    return rest.where(rest.amax(-1, keepdim=True) > -torch.inf, logits)


def greedy_ids(logits: Tensor) -> Tensor:
    """Returns the likeliest token of each row."""
    if logits.is_cpu:  # numpy's argmax is vectorised, and torch's is not.
        return torch.as_tensor(logits.float().numpy().argmax(-1))
    return logits.argmax(-1)


def _is_finite(logits: Tensor) -> bool:
    """One NaN makes the maximum NaN. A model may rule out some tokens with minus infinity."""
    return math.isfinite(logits.amax())


def _greedy_id(logits: Tensor) -> int:
    return int(logits.float().numpy().argmax() if logits.is_cpu else logits.argmax())


def _apply_penalties_and_bias(
    logits: Tensor, sampling: SamplingParams, history: Sequence[int]
) -> Tensor:
    if not (history or sampling.logit_bias):
        return logits
    device = logits.device
    logits = logits.to(torch.float32, copy=True)
    history_ids = torch.tensor(history, dtype=torch.int64, device=device)
    if (penalty := sampling.repetition_penalty) != 1:
        seen = logits[history_ids]
        logits[history_ids] = torch.where(seen > 0, seen / penalty, seen * penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        ids, counts = torch.unique(history_ids[sampling.answer_start :], return_counts=True)
        logits[ids] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if sampling.logit_bias:
        biased_ids = torch.from_numpy(np.fromiter(sampling.logit_bias, np.int64))
        biases = torch.from_numpy(np.fromiter(sampling.logit_bias.values(), np.float32))
        logits.index_add_(0, biased_ids.to(device), biases.to(device))
    return logits


def _random_id(logits: Tensor, sampling: SamplingParams, position: int) -> int:
    # A weight is a probability divided by that of the likeliest token.
    weights = ((logits.double() - logits.max()) / sampling.temperature).exp()
    ids = None  # Until a filter reorders the weights, an index is a token id.
    if 0 < sampling.top_k < len(weights):
        weights, ids = weights.topk(sampling.top_k)
    if sampling.top_p < 1:
        weights, indices = _nucleus(weights, sampling.top_p)
        ids = indices if ids is None else ids[indices]
    if sampling.min_p:
        weights = weights * (weights >= sampling.min_p)
    totals = weights.cumsum(0)
    target = totals[-1] * uniform(sampling.seed, position)
    index = min(int(torch.searchsorted(totals, target, right=True)), len(totals) - 1)
    return index if ids is None else int(ids[index])


def _nucleus(weights: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    """Returns the fewest largest weights that reach `top_p` of the total, and their indices."""
    needed = top_p * weights.sum()
    num_candidates = FIRST_CANDIDATES
    top = weights.topk(min(num_candidates, len(weights)))
    while top.values.sum() < needed and num_candidates < len(weights):
        num_candidates *= CANDIDATE_GROWTH
        top = weights.topk(min(num_candidates, len(weights)))
    num_kept = int(torch.searchsorted(top.values.cumsum(0), needed)) + 1
    return top.values[:num_kept], top.indices[:num_kept]
