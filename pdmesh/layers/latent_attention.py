"""Multi-head latent attention (MLA), for one rank's heads. Every rank caches the whole latent.

Keys and values are never made. The up-projection is absorbed instead: each query is taken into
the latent's space, and each result out of it. Prefill and decode both do so, and therefore sum in
the same order.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pdmesh.kernels.base import Norm
from pdmesh.kernels.fusion import LatentMixer, Projection
from pdmesh.kernels.matrix import as_floats
from pdmesh.layers.forward_batch import ForwardBatch
from pdmesh.layers.specs import CacheSlot, LatentSpec
from pdmesh.layers.weight_loader import OutputShard, WeightLoader, head_elements

NORM_EPSILON = 1e-6


class LatentAttention:
    def __init__(
        self, loader: WeightLoader, spec: LatentSpec, prefix: str, slots: Sequence[CacheSlot]
    ) -> None:
        name = f"{prefix}.self_attn"
        heads = loader.parallel.heads(spec.num_heads)
        self._spec = spec
        self._kernels = loader.kernels
        (self._slot,) = slots
        self._rope = loader.rope(spec.rope, spec.rotary_dim)
        self._low_rank_query: tuple[Projection, Norm] | None = None
        if rank := spec.query_rank:
            self._low_rank_query = (
                loader.replicated(f"{name}.q_a_proj", rank, loader.hidden_size, spec.bias),
                loader.norm(f"{name}.q_a_layernorm", rank, NORM_EPSILON),
            )
        q_name = f"{name}.q_b_proj" if rank else f"{name}.q_proj"
        q_proj = OutputShard.of_heads(
            q_name, spec.num_heads, heads, spec.nope_dim + spec.rotary_dim
        )
        self._q_proj = loader.column_parallel([q_proj], rank or loader.hidden_size)
        cached_dim = spec.latent_rank + spec.rotary_dim
        self._kv_a_proj = loader.replicated(
            f"{name}.kv_a_proj_with_mqa", cached_dim, loader.hidden_size, spec.bias
        )
        self._latent_norm = loader.norm(f"{name}.kv_a_layernorm", spec.latent_rank, NORM_EPSILON)

        # For each head, kv_b_proj makes the key's part without RoPE, and then the value.
        head_dim = spec.nope_dim + spec.value_dim
        kv_b_proj = OutputShard.of_heads(f"{name}.kv_b_proj", spec.num_heads, heads, head_dim)
        by_head = as_floats(loader.read(kv_b_proj, spec.latent_rank))
        by_head = by_head.view(len(heads), head_dim, spec.latent_rank)
        self._into_latent = loader.kernels.head_linear(by_head[:, : spec.nope_dim].mT)
        self._out_of_latent = loader.kernels.head_linear(by_head[:, spec.nope_dim :])
        self._o_proj = loader.row_parallel(
            f"{name}.o_proj",
            spec.num_heads * spec.value_dim,
            head_elements(heads, spec.value_dim),
            spec.bias,
        )

    def describe(self) -> LatentMixer:
        return LatentMixer(
            low_rank_query=self._low_rank_query,
            q_proj=self._q_proj,
            kv_a_proj=self._kv_a_proj,
            latent_norm=self._latent_norm,
            into_latent=self._into_latent,
            out_of_latent=self._out_of_latent,
            o_proj=self._o_proj,
            rope=self._rope,
            slot=self._slot,
            is_interleaved=self._spec.interleaved,
            scale=self._spec.scale,
        )

    def _with_rope(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """Returns a rotated copy. The kernels pair the two halves, so neighbours are parted."""
        x = torch.cat([x[..., ::2], x[..., 1::2]] if self._spec.interleaved else [x], 2)
        self._kernels.rotate(x, batch.cos_sin(self._rope))
        return x

    def update_cache(self, x: Tensor, batch: ForwardBatch) -> list[Tensor]:
        """Writes the latent. Queries are made in `mix`, only for the rows that need them."""
        rank = self._spec.latent_rank
        projected = self._kv_a_proj(x)[:, None]
        latent = self._latent_norm(projected[..., :rank])
        k_rope = self._with_rope(projected[..., rank:], batch)
        batch.attention.write(batch.cache(self._slot), torch.cat([latent, k_rope], 2), None)
        return [x]

    def mix(
        self, activations: list[Tensor], batch: ForwardBatch, residual: Tensor | None
    ) -> Tensor:
        spec = self._spec
        (q,) = activations
        if self._low_rank_query:
            q_a_proj, q_a_norm = self._low_rank_query
            q = q_a_norm(q_a_proj(q))
        q = self._q_proj(q).view(len(q), -1, spec.nope_dim + spec.rotary_dim)
        q_latent = self._into_latent(q[..., : spec.nope_dim])
        q_rope = self._with_rope(q[..., spec.nope_dim :], batch)
        q = torch.cat([q_latent, q_rope], 2)
        attended = batch.attention.attend(batch.cache(self._slot), q, spec.scale)
        values = self._out_of_latent(attended.view(len(q), -1, spec.latent_rank))
        return self._o_proj(values.flatten(1), residual)
