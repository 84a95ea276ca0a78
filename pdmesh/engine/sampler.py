"""Chooses tokens. A draw depends on (seed, position) and one row of logits, and on nothing else."""

import hashlib
import struct

import torch
from torch import Tensor

from pdmesh.engine.sequence import Sampling
from pdmesh.v1.sampling_pb2 import Token, TokenLogprob

# Sorting a vocabulary costs a third of a small model's step. These many usually hold top-p.
FIRST_CANDIDATES = 256


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1) that is the same on every machine."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def sample(logits: Tensor, sampling: Sampling, position: int) -> Token:
    if sampling.temperature:
        token = Token(id=_draw(logits, sampling, position))
    else:
        token = Token(id=int(likeliest(logits)))
    if sampling.logprobs is not None:
        logprobs = logits.float().log_softmax(0)
        token.logprob = float(logprobs[token.id])
        values, ids = logprobs.topk(min(sampling.logprobs, len(logits)))
        pairs = zip(ids.tolist(), values.tolist(), strict=True)
        token.top.extend(TokenLogprob(id=id_, logprob=value) for id_, value in pairs)
    return token


def likeliest(logits: Tensor) -> Tensor:
    # On a CPU, numpy's argmax is vectorised and torch's is not.
    return (
        torch.as_tensor(logits.float().numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)
    )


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
    totals = weights.cumsum(0)
    target = totals[-1] * uniform(sampling.seed, position)
    index = min(int(torch.searchsorted(totals, target, right=True)), len(totals) - 1)
    return index if ids is None else int(ids[index])
