"""Rotary position tables. They are computed in float32, as the models were trained."""

import math

import torch
from torch import Tensor

from pdmesh.models.config import RopeSpec


def rope_table(spec: RopeSpec, head_dim: int, num_positions: int) -> Tensor:
    """[position, head_dim]: the cosines of each pair's angle, then the sines."""
    periods = spec.rope_theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    frequencies = 1.0 / periods
    kept = _share_unscaled(spec, frequencies)
    frequencies = frequencies / spec.factor * (1 - kept) + frequencies * kept
    angles = torch.outer(torch.arange(num_positions).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * _magnitude(spec)


def _share_unscaled(spec: RopeSpec, frequencies: Tensor) -> Tensor:
    """Every variant blends each frequency with itself divided by `factor`. This is the blend."""
    if spec.rope_type == "llama3":
        turns = frequencies * (spec.original_max_position_embeddings / math.tau)
        band = spec.high_freq_factor - spec.low_freq_factor
        return ((turns - spec.low_freq_factor) / band).clamp(0, 1)
    if spec.rope_type == "yarn":
        pairs = len(frequencies)
        # The pairs that turn beta_fast and beta_slow times over the original context.
        fast, slow = (
            pairs * math.log(spec.original_max_position_embeddings / math.tau / n, spec.rope_theta)
            for n in (spec.beta_fast, spec.beta_slow)
        )
        if spec.truncate:
            fast, slow = math.floor(fast), math.ceil(slow)
        fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
        return 1 - ((torch.arange(pairs) - fast) / (slow - fast or 0.001)).clamp(0, 1)
    return torch.full_like(frequencies, float(spec.rope_type != "linear"))


def _magnitude(spec: RopeSpec) -> float:
    if spec.rope_type != "yarn":
        return 1.0
    if spec.attention_factor is not None:
        return spec.attention_factor
    growth = 0.1 * math.log(max(spec.factor, 1.0))
    if spec.mscale and spec.mscale_all_dim:
        return (1 + growth * spec.mscale) / (1 + growth * spec.mscale_all_dim)
    return 1 + growth
