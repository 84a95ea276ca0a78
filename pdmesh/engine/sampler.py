"""Chooses tokens. A draw depends on the seed, one row of logits and the tokens before it."""

import hashlib
import struct
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pdmesh.engine.sampling import Sampling
from pdmesh.v1.sampling_pb2 import Token, TokenLogprob

# Sorting a vocabulary costs a third of a small model's step. These many usually hold top-p.
FIRST_CANDIDATES = 256


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1) that is the same on every machine."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def sample(
    logits: Tensor,
    sampling: Sampling,
    position: int,
    history: Sequence[int] = (),
    allowed: Tensor | None = None,
) -> Token:
    """`history` is needed for penalties. `allowed` is a grammar's mask."""
    adjusted = _adjust(logits, sampling, history)
    if allowed is not None:
        adjusted = adjusted.masked_fill(~allowed.to(logits.device), -torch.inf)
    id_ = _draw(adjusted, sampling, position) if sampling.temperature else _argmax(adjusted)
    return Token(id=id_) if sampling.logprobs is None else score(logits, id_, sampling.logprobs)


def score(logits: Tensor, id_: int, num_likeliest: int) -> Token:
    logprobs = logits.float().log_softmax(0)
    values, ids = logprobs.topk(min(num_likeliest, len(logits)))
    pairs = zip(ids.tolist(), values.tolist(), strict=True)
    top = [TokenLogprob(id=other, logprob=value) for other, value in pairs]
    return Token(id=id_, logprob=float(logprobs[id_]), top=top)


def _adjust(logits: Tensor, sampling: Sampling, history: Sequence[int]) -> Tensor:
    if not (history or sampling.logit_bias):
        return logits
    logits = logits.to(torch.float32, copy=True)
    earlier = torch.tensor(history, dtype=torch.int64, device=logits.device)
    if (factor := sampling.repetition_penalty) != 1:
        seen = logits[earlier]
        logits[earlier] = torch.where(seen > 0, seen / factor, seen * factor)
    if sampling.presence_penalty or sampling.frequency_penalty:
        ids, counts = torch.unique(earlier[sampling.answer_start :], return_counts=True)
        logits[ids] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if biases := sampling.logit_bias:
        columns = np.fromiter(biases, np.int64), np.fromiter(biases.values(), np.float32)
        logits.index_add_(0, *(torch.from_numpy(own).to(logits.device) for own in columns))
    return logits


def likeliest(logits: Tensor) -> Tensor:
    # On a CPU, numpy's argmax is vectorised and torch's is not.
    return (
        torch.as_tensor(logits.float().numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)
    )


def _argmax(logits: Tensor) -> int:
    return int(logits.float().numpy().argmax() if logits.is_cpu else logits.argmax())


def _draw(logits: Tensor, sampling: Sampling, position: int) -> int:
    weights = ((logits.double() - logits.max()) / sampling.temperature).exp()
    ids = None
    if 0 < sampling.top_k < len(weights):
        weights, ids = weights.topk(sampling.top_k)
    if sampling.top_p < 1:
        needed = sampling.top_p * weights.sum()
        count = FIRST_CANDIDATES
        while (top := weights.topk(min(count, len(weights)))).values.sum() < needed:
            if count >= len(weights):
                break
            count *= 16
        kept = int(torch.searchsorted(top.values.cumsum(0), needed)) + 1
        weights = top.values[:kept]
        ids = top.indices if ids is None else ids[top.indices]
    if sampling.min_p:
        weights = weights * (weights >= sampling.min_p)  # The likeliest weighs 1.
    totals = weights.cumsum(0)
    target = totals[-1] * uniform(sampling.seed, position)
    index = min(int(torch.searchsorted(totals, target, right=True)), len(totals) - 1)
    return index if ids is None else int(ids[index])
