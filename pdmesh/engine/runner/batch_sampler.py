"""Does for a whole batch on a GPU what sampler.py does for one row, and waits for the GPU once."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pdmesh.engine.runner.sampler import uniform, withhold
from pdmesh.kv.device import to_device
from pdmesh.sampling.params import SamplingParams
from pdmesh.v1.sampling_pb2 import Token, TokenLogprob

NOT_FINITE = -1
"""Takes the place of a token's id, on its way from the GPU."""


class Draw(NamedTuple):
    """One token to sample. These are the arguments of `sample`, with a row for its logits."""

    row: int
    sampling: SamplingParams
    position: int
    history: Sequence[int] = ()
    allowed: NDArray[np.bool_] | None = None


def _upload(
    values: Sequence[object], device: torch.device, dtype: torch.dtype = torch.int64
) -> Tensor:
    return to_device(torch.tensor(values, dtype=dtype), device)


def sample_batch(logits: Tensor, draws: Sequence[Draw]) -> list[Token | None]:
    if not draws:
        return []
    drawn_rows = [draw.row for draw in draws]
    if drawn_rows != list(range(len(logits))):
        logits = logits[_upload(drawn_rows, logits.device)]
    adjusted = _apply_min_tokens(_adjust_logits(logits, draws), draws)
    ids = adjusted.argmax(1)

    # Only top-k and top-p need the vocabulary sorted, so the other rows are drawn apart.
    vocab_size = logits.shape[1]
    rows_by_sorting: dict[bool, list[int]] = {False: [], True: []}
    for row, draw in enumerate(draws):
        sampling = draw.sampling
        if sampling.temperature:
            needs_sorting = 0 < sampling.top_k < vocab_size or sampling.top_p < 1
            rows_by_sorting[needs_sorting].append(row)
    for needs_sorting, rows in rows_by_sorting.items():
        if rows:
            indices = _upload(rows, logits.device)
            ids[indices] = _random_ids(adjusted[indices], [draws[i] for i in rows], needs_sorting)
    return score_batch(logits, ids, [draw.sampling.logprobs for draw in draws])


def score_batch(logits: Tensor, ids: Tensor, nums_top: Sequence[int | None]) -> list[Token | None]:
    """Returns each row's token, with its logprob and those of that many of the likeliest tokens.

    A row whose number is None gets no logprobs, and one whose logits aren't finite gets no token.
    """
    checked_ids = ids.where(logits.amax(1).isfinite(), NOT_FINITE)
    rows = [row for row, num_top in enumerate(nums_top) if num_top is not None]
    if not rows:
        return [None if id_ == NOT_FINITE else Token(id=id_) for id_ in checked_ids.tolist()]
    indices = _upload(rows, logits.device)
    max_top = min(max(num_top or 0 for num_top in nums_top), logits.shape[1])
    logprobs = logits[indices].float().log_softmax(1)
    own_logprobs = logprobs.gather(1, ids[indices, None])
    top_logprobs, top_ids = logprobs.topk(max_top)

    # One table brings it all to the host. A row is: id, logprob, top logprobs, top ids.
    table = ids.new_zeros((len(ids), 2 + 2 * max_top), dtype=torch.float64)
    table[:, 0] = checked_ids
    table[indices, 1:] = torch.cat([x.double() for x in (own_logprobs, top_logprobs, top_ids)], 1)
    tokens: list[Token | None] = []
    for (id_, logprob, *top), num_top in zip(table.tolist(), nums_top, strict=True):
        token = None if id_ == NOT_FINITE else Token(id=int(id_))
        if token and num_top is not None:
            pairs = list(zip(top[max_top:], top[:max_top], strict=True))[:num_top]
            token.logprob = logprob
            token.top.extend(TokenLogprob(id=int(other), logprob=value) for other, value in pairs)
        tokens.append(token)
    return tokens


def _adjust_logits(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Applies penalties, biases and grammars. The host has every history, so it does the counting.

    Each kind of change is gathered by its index into the flattened logits.
    """
    repetition_penalties: dict[int, float] = {}
    count_penalties: dict[int, float] = {}
    biases: dict[int, float] = {}
    for row, draw in enumerate(draws):
        sampling = draw.sampling
        row_start = row * logits.shape[1]
        if sampling.repetition_penalty != 1:
            for id_ in draw.history:
                repetition_penalties[row_start + id_] = sampling.repetition_penalty
        if sampling.presence_penalty or sampling.frequency_penalty:
            for id_, count in Counter(draw.history[sampling.answer_start :]).items():
                penalty = sampling.presence_penalty + sampling.frequency_penalty * count
                count_penalties[row_start + id_] = -penalty
        for id_, bias in sampling.logit_bias.items():
            biases[row_start + id_] = bias
    masks = {row: draw.allowed for row, draw in enumerate(draws) if draw.allowed is not None}
    if not (repetition_penalties or count_penalties or biases or masks):
        return logits

    logits = logits.to(torch.float32, copy=True).contiguous()
    flat = logits.view(-1)
    if repetition_penalties:
        indices, factors = _upload_changes(repetition_penalties, logits.device)
        seen = flat[indices]
        flat[indices] = torch.where(seen > 0, seen / factors, seen * factors)
    for additions in (count_penalties, biases):
        if additions:
            indices, amounts = _upload_changes(additions, logits.device)
            flat[indices] = flat[indices] + amounts
    if masks:
        rows = _upload(list(masks), logits.device)
        allowed = to_device(torch.from_numpy(np.stack(list(masks.values()))), logits.device)
        logits[rows] = logits[rows].masked_fill(~allowed, -torch.inf)
    return logits


def _apply_min_tokens(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    vocab_size = logits.shape[1]
    indices = [
        row * vocab_size + id_
        for row, draw in enumerate(draws)
        for id_ in draw.sampling.withheld_at(draw.position)
    ]
    return withhold(logits, _upload(indices, logits.device)) if indices else logits


def _upload_changes(changes: dict[int, float], device: torch.device) -> tuple[Tensor, Tensor]:
    return _upload(list(changes), device), _upload(list(changes.values()), device, torch.float32)


def _random_ids(logits: Tensor, draws: Sequence[Draw], needs_sorting: bool) -> Tensor:
    vocab_size = logits.shape[1]
    settings = []
    for draw in draws:
        sampling = draw.sampling
        settings.append(
            (
                sampling.temperature,
                sampling.top_k or vocab_size,
                sampling.top_p,
                sampling.min_p,
                uniform(sampling.seed, draw.position),
            )
        )
    columns = _upload(settings, logits.device, torch.float64).split(1, 1)  # type: ignore[no-untyped-call]
    temperature, top_k, top_p, min_p, quantile = columns

    sorted_ids = None
    if needs_sorting:
        logits, sorted_ids = logits.sort(stable=True, dim=1, descending=True)
    weights = ((logits.double() - logits.amax(1, keepdim=True)) / temperature).exp()
    if needs_sorting:
        places = torch.arange(vocab_size, device=logits.device)
        totals = weights.mul_(places < top_k).cumsum(1)
        weights.mul_(places <= torch.searchsorted(totals, top_p * totals[:, -1:]))
    totals = weights.mul_(weights >= min_p).cumsum(1)
    # A GPU's running sum is not sequential, and can step by a rounding error where a weight is 0.
    is_past = (totals > totals[:, -1:] * quantile) & (weights > 0)
    index = torch.where(is_past.any(1), is_past.byte().argmax(1), weights.argmax(1))
    return index if sorted_ids is None else sorted_ids.gather(1, index[:, None])[:, 0]
