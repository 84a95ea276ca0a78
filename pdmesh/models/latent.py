"""Latent attention, for one rank's heads. Every rank caches the whole latent.

Keys and values are never made. Each query is taken into the latent's space instead, and each
result out of it, for prompts and answers alike, so that both sum in one order.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pdmesh.kernels.matrix import as_floats
from pdmesh.models.parts import Function, Outputs, Parts, elements
from pdmesh.models.passes import Pass
from pdmesh.models.spec import LatentSpec

NORM_EPSILON = 1e-6


class LatentAttention:
    def __init__(
        self, parts: Parts, spec: LatentSpec, layer: str, slots: Sequence[tuple[int, int]]
    ) -> None:
        name, heads = f"{layer}.self_attn", parts.parallel.heads(spec.heads)
        self._spec = spec
        self._kernels = parts.kernels
        (self._slot,) = slots
        self._rope = parts.rope(spec.rope, spec.rotary_dim)

        def whole(projection: str, count: int) -> list[Outputs]:
            return [Outputs(f"{name}.{projection}", count, range(count))]

        def own(projection: str, dim: int) -> Outputs:
            return Outputs(f"{name}.{projection}", spec.heads * dim, elements(heads, dim))

        query_dim = spec.plain_dim + spec.rotary_dim
        self._to_queries: list[Function]
        if rank := spec.query_rank:
            self._to_queries = [
                parts.outputs(whole("q_a_proj", rank), parts.hidden, spec.bias),
                parts.norm(f"{name}.q_a_layernorm", rank, NORM_EPSILON),
                parts.outputs([own("q_b_proj", query_dim)], rank),
            ]
        else:
            self._to_queries = [parts.outputs([own("q_proj", query_dim)], parts.hidden)]
        latent = whole("kv_a_proj_with_mqa", spec.latent_rank + spec.rotary_dim)
        self._to_latent = parts.outputs(latent, parts.hidden, spec.bias)
        self._latent_norm = parts.norm(f"{name}.kv_a_layernorm", spec.latent_rank, NORM_EPSILON)

        up = own("kv_b_proj", spec.plain_dim + spec.value_dim)
        by_head = as_floats(parts.weights.matrix(up.name, up.total, spec.latent_rank, up.wanted))
        by_head = by_head.view(len(heads), -1, spec.latent_rank)
        self._into_latent = parts.kernels.head_linear(by_head[:, : spec.plain_dim].mT)
        self._out_of_latent = parts.kernels.head_linear(by_head[:, spec.plain_dim :])
        mixed = spec.heads * spec.value_dim, elements(heads, spec.value_dim)
        self._output = parts.inputs(f"{name}.o_proj", *mixed, spec.bias)

    def _rotated(self, x: Tensor, step: Pass) -> Tensor:
        x = torch.cat([x[..., ::2], x[..., 1::2]] if self._spec.interleaved else [x], 2)
        self._kernels.rotate(x, step.cos_sin(self._rope))
        return x

    def fill(self, x: Tensor, step: Pass) -> list[Tensor]:
        both, rank = self._to_latent(x)[:, None], self._spec.latent_rank
        key = [self._latent_norm(both[..., :rank]), self._rotated(both[..., rank:], step)]
        step.attention.write(step.cache(self._slot), torch.cat(key, 2), None)
        return [x]

    def mix(self, carried: list[Tensor], step: Pass, residual: Tensor | None) -> Tensor:
        spec, (q,) = self._spec, carried
        for function in self._to_queries:
            q = function(q)
        q = q.view(len(q), -1, spec.plain_dim + spec.rotary_dim)
        plain, rotary = q[..., : spec.plain_dim], q[..., spec.plain_dim :]
        q = torch.cat([self._into_latent(plain), self._rotated(rotary, step)], 2)
        mixed = step.attention.attend(step.cache(self._slot), q, spec.scale)
        values = self._out_of_latent(mixed.view(len(q), -1, spec.latent_rank))
        return self._output(values.flatten(1), residual)
