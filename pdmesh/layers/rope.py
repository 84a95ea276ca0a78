"""Rotary position tables. They are computed in float32, as the models were trained."""

import math

import torch
from torch import Tensor

from pdmesh.layers.specs import RopeSpec

NARROWEST_YARN_RAMP = 0.001


def rope_table(spec: RopeSpec, head_dim: int, num_positions: int) -> Tensor:
    """Returns [position, head_dim]: the cosines of each pair's angle, then the sines."""
    periods = spec.rope_theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    frequencies = 1.0 / periods
    unscaled = _unscaled_share(spec, frequencies)
    frequencies = frequencies / spec.factor * (1 - unscaled) + frequencies * unscaled
    angles = torch.outer(torch.arange(num_positions).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * _attention_factor(spec)


def _unscaled_share(spec: RopeSpec, frequencies: Tensor) -> Tensor:
    """Every variant blends a frequency with itself divided by `factor`. This weighs the first."""
    if spec.rope_type == "llama3":
        turns = frequencies * (spec.original_max_position_embeddings / math.tau)
        band = spec.high_freq_factor - spec.low_freq_factor
        return ((turns - spec.low_freq_factor) / band).clamp(0, 1)
    if spec.rope_type == "yarn":
        return 1 - _yarn_ramp(spec, len(frequencies))
    if spec.rope_type == "linear":
        return torch.zeros_like(frequencies)
    return torch.ones_like(frequencies)


def _yarn_ramp(spec: RopeSpec, num_pairs: int) -> Tensor:
    """Rises from 0 to 1 between the pairs that turn `beta_fast` and `beta_slow` times."""

    def pair_with(turns: float) -> float:
        period = spec.original_max_position_embeddings / math.tau / turns
        return num_pairs * math.log(period, spec.rope_theta)

    fast = pair_with(spec.beta_fast)
    slow = pair_with(spec.beta_slow)
    if spec.truncate:
        fast = math.floor(fast)
        slow = math.ceil(slow)
    fast = max(fast, 0)
    slow = min(slow, 2 * num_pairs - 1)
    return ((torch.arange(num_pairs) - fast) / (slow - fast or NARROWEST_YARN_RAMP)).clamp(0, 1)


def _attention_factor(spec: RopeSpec) -> float:
    if spec.rope_type != "yarn":
        return 1.0
    if spec.attention_factor is not None:
        return spec.attention_factor
    growth = 0.1 * math.log(max(spec.factor, 1.0))
    if spec.mscale and spec.mscale_all_dim:
        return (1 + growth * spec.mscale) / (1 + growth * spec.mscale_all_dim)
    return 1 + growth
