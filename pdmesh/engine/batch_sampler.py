"""What sampler.py does for one row, for a whole batch on a GPU, with one wait for the device."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pdmesh.engine.sampler import uniform
from pdmesh.engine.sampling import Sampling
from pdmesh.kv.device import to_device
from pdmesh.v1.sampling_pb2 import Token, TokenLogprob


class Draw(NamedTuple):
    """The arguments of `sample`, with a row of the batch for its logits."""

    row: int
    sampling: Sampling
    position: int
    history: Sequence[int] = ()
    allowed: NDArray[np.bool_] | None = None


def _sent(values: Sequence[object], like: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    return to_device(torch.tensor(values, dtype=dtype), like.device)


def sample_batch(logits: Tensor, draws: Sequence[Draw]) -> list[Token]:
    if not draws:
        return []
    if [draw.row for draw in draws] != list(range(len(logits))):
        logits = logits[_sent([draw.row for draw in draws], logits)]
    adjusted = _adjusted(logits, draws)
    ids = adjusted.argmax(1)
    for is_sorted in (False, True):
        rows = [
            row
            for row, (_, own, *_) in enumerate(draws)
            if own.temperature and is_sorted == (0 < own.top_k < logits.shape[1] or own.top_p < 1)
        ]
        if rows:
            where = _sent(rows, logits)
            ids[where] = _drawn(adjusted[where], [draws[row] for row in rows], is_sorted)
    return score_batch(logits, ids, [draw.sampling.logprobs for draw in draws])


def score_batch(logits: Tensor, ids: Tensor, num_likeliest: Sequence[int | None]) -> list[Token]:
    """A row with None gets no logprob."""
    rows = [row for row, count in enumerate(num_likeliest) if count is not None]
    if not rows:
        return [Token(id=id_) for id_ in ids.tolist()]
    where, most = (
        _sent(rows, logits),
        min(max(filter(None, num_likeliest), default=0), logits.shape[1]),
    )
    logprobs = logits[where].float().log_softmax(1)
    figures = ids.new_zeros((len(ids), 2 + 2 * most), dtype=torch.float64)
    figures[:, 0] = ids
    parts = logprobs.gather(1, ids[where, None]), *logprobs.topk(most)
    figures[where, 1:] = torch.cat([part.double() for part in parts], 1)
    tokens = []
    for (id_, logprob, *top), count in zip(figures.tolist(), num_likeliest, strict=True):
        tokens.append(token := Token(id=int(id_)))
        if count is not None:
            pairs = list(zip(top[most:], top[:most], strict=True))[:count]
            token.logprob = logprob
            token.top.extend(TokenLogprob(id=int(other), logprob=value) for other, value in pairs)
    return tokens


def _adjusted(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """The host has every history, so it does the counting."""
    factors: dict[int, float] = {}
    penalties: dict[int, float] = {}
    biases: dict[int, float] = {}
    for row, (_, own, _, history, _) in enumerate(draws):
        first = row * logits.shape[1]
        if own.repetition_penalty != 1:
            factors |= {first + id_: own.repetition_penalty for id_ in history}
        if own.presence_penalty or own.frequency_penalty:
            for id_, count in Counter(history[own.answer_start :]).items():
                penalties[first + id_] = -own.presence_penalty - own.frequency_penalty * count
        biases |= {first + id_: bias for id_, bias in own.logit_bias.items()}
    masks = {row: draw.allowed for row, draw in enumerate(draws) if draw.allowed is not None}
    if not (factors or penalties or biases or masks):
        return logits
    logits = logits.to(torch.float32, copy=True).contiguous()
    flat = logits.view(-1)
    for changes in filter(None, (factors, penalties, biases)):
        where, by = _sent(list(changes), flat), _sent(list(changes.values()), flat, flat.dtype)
        seen = flat[where]
        flat[where] = (
            torch.where(seen > 0, seen / by, seen * by) if changes is factors else seen + by
        )
    if masks:
        where = _sent(list(masks), logits)
        allowed = to_device(torch.from_numpy(np.stack(list(masks.values()))), logits.device)
        logits[where] = logits[where].masked_fill(~allowed, -torch.inf)
    return logits


def _drawn(logits: Tensor, draws: Sequence[Draw], is_sorted: bool) -> Tensor:
    width, order = logits.shape[1], None
    settings = [
        (own.temperature, own.top_k or width, own.top_p, own.min_p, uniform(own.seed, position))
        for _, own, position, *_ in draws
    ]
    temperature, top_k, top_p, min_p, chance = _sent(settings, logits, torch.float64).split(1, 1)  # type: ignore[no-untyped-call]
    if is_sorted:
        logits, order = logits.sort(stable=True, dim=1, descending=True)
    weights = ((logits.double() - logits.amax(1, keepdim=True)) / temperature).exp()
    if is_sorted:
        places = torch.arange(width, device=logits.device)
        totals = weights.mul_(places < top_k).cumsum(1)
        weights.mul_(places <= torch.searchsorted(totals, top_p * totals[:, -1:]))
    totals = weights.mul_(weights >= min_p).cumsum(1)
    # A GPU's running sum is not sequential, and can step by a rounding error where a weight is 0.
    is_past = (totals > totals[:, -1:] * chance) & (weights > 0)
    index = torch.where(is_past.any(1), is_past.byte().argmax(1), weights.argmax(1))
    return index if order is None else order.gather(1, index[:, None])[:, 0]
