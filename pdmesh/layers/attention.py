"""Grouped-query attention, for one rank's heads."""

from collections.abc import Sequence

from torch import Tensor

from pdmesh.kernels.base import Norm
from pdmesh.kernels.fusion import AttentionMixer
from pdmesh.layers.forward_batch import ForwardBatch
from pdmesh.layers.specs import AttentionSpec, CacheSlot
from pdmesh.layers.weight_loader import OutputShard, WeightLoader, head_elements


def _separate_qkv_shards(
    loader: WeightLoader, spec: AttentionSpec, name: str, heads: range, kv_heads: range
) -> list[OutputShard]:
    k_name = f"{name}.k_proj"
    v_name = f"{name}.v_proj"
    k_scales, v_scales = loader.tensors.scales_by_head(
        (k_name, v_name), spec.num_kv_heads, (spec.key_dim, spec.value_dim), loader.hidden_size
    )
    return [
        OutputShard.of_heads(f"{name}.q_proj", spec.num_heads, heads, spec.query_dim),
        OutputShard.of_heads(k_name, spec.num_kv_heads, kv_heads, spec.key_dim, k_scales),
        OutputShard.of_heads(v_name, spec.num_kv_heads, kv_heads, spec.value_dim, v_scales),
    ]


def _fused_qkv_shards(
    loader: WeightLoader, spec: AttentionSpec, name: str, heads: range, kv_heads: range
) -> list[OutputShard]:
    """Returns the rank's rows of Q from each chunk that has some, then those of K, then of V."""
    name = f"{name}.qkv_proj"
    num_chunks = spec.qkv_chunks
    kv_heads_per_chunk = spec.num_kv_heads // num_chunks
    sections = [
        (heads, spec.num_heads // num_chunks, spec.query_dim),
        (kv_heads, kv_heads_per_chunk, spec.key_dim),
        (kv_heads, kv_heads_per_chunk, spec.value_dim),
    ]
    chunk_rows = sum(heads_per_chunk * head_dim for _, heads_per_chunk, head_dim in sections)
    scales = loader.tensors.scales_by_chunk(name, num_chunks, chunk_rows, loader.hidden_size)
    shards = []
    section_start = 0
    for wanted, heads_per_chunk, head_dim in sections:
        for chunk in range(num_chunks):
            first = chunk * heads_per_chunk
            within = range(max(wanted.start - first, 0), min(wanted.stop - first, heads_per_chunk))
            if within:
                rows = head_elements(within, head_dim, chunk * chunk_rows + section_start)
                shards.append(OutputShard(name, num_chunks * chunk_rows, rows, scales))
        section_start += heads_per_chunk * head_dim
    return shards


class GroupedAttention:
    def __init__(
        self, loader: WeightLoader, spec: AttentionSpec, prefix: str, slots: Sequence[CacheSlot]
    ) -> None:
        name = f"{prefix}.self_attn"
        heads = loader.parallel.heads(spec.num_heads)
        kv_heads = loader.parallel.heads(spec.num_kv_heads)
        self._spec = spec
        self._kernels = loader.kernels
        (self._slot,) = slots
        self._num_heads = len(heads)
        self._num_kv_heads = len(kv_heads)
        self._scale = spec.score_scale or spec.key_dim**-0.5
        self._rope = loader.rope(spec.rope, spec.key_dim)
        self._qk_norms: list[Norm] = []
        if spec.qk_norm:
            self._qk_norms = [loader.norm(f"{name}.{x}_norm", spec.key_dim) for x in "qk"]

        find_shards = _fused_qkv_shards if spec.qkv_chunks else _separate_qkv_shards
        shards = find_shards(loader, spec, name, heads, kv_heads)
        self._qkv_proj = loader.column_parallel(shards, loader.hidden_size, spec.qkv_bias)
        self._qkv_widths = [
            len(heads) * spec.query_dim,
            len(kv_heads) * spec.key_dim,
            len(kv_heads) * spec.value_dim,
        ]
        self._o_proj = loader.row_parallel(
            f"{name}.o_proj",
            spec.num_heads * spec.value_dim,
            head_elements(heads, spec.value_dim),
            spec.output_bias,
        )
        self._sinks = None
        if spec.sinks:
            sinks_name = f"{name}.sinks"
            if sinks_name not in loader.tensors:
                sinks_name = f"{name}.attention_sink_bias"
            self._sinks = loader.keep(loader.tensors.get(sinks_name, spec.num_heads)[heads])

    def describe(self) -> AttentionMixer:
        return AttentionMixer(
            qkv_proj=self._qkv_proj,
            o_proj=self._o_proj,
            qk_norms=self._qk_norms,
            rope=self._rope,
            slot=self._slot,
            sinks=self._sinks,
            num_heads=self._num_heads,
            has_output_gate=self._spec.output_gate,
            scale=self._scale,
            value_scale=self._spec.value_scale,
            output_scale=self._spec.output_scale,
        )

    def update_cache(self, x: Tensor, batch: ForwardBatch) -> list[Tensor]:
        """Writes the keys and values, and returns the queries and any output gate."""
        spec = self._spec
        num_rows = x.shape[0]
        q, k, v = self._qkv_proj(x).split_with_sizes(self._qkv_widths, 1)
        q = q.view(num_rows, self._num_heads, spec.query_dim)
        k = k.view(num_rows, self._num_kv_heads, spec.key_dim)
        v = v.view(num_rows, self._num_kv_heads, spec.value_dim)
        gate = None
        if spec.output_gate:
            gate = q[..., spec.key_dim :].flatten(1)
            q = q[..., : spec.key_dim].contiguous()
        if self._qk_norms:
            q_norm, k_norm = self._qk_norms
            q = q_norm(q)
            k = k_norm(k)
        if spec.value_scale != 1:
            v = v * spec.value_scale
        cos_sin = batch.cos_sin(self._rope)
        self._kernels.rotate(q, cos_sin)
        self._kernels.rotate(k, cos_sin)
        batch.attention.write(batch.cache(self._slot), k, v)
        return [q] if gate is None else [q, gate]

    def mix(
        self, activations: list[Tensor], batch: ForwardBatch, residual: Tensor | None
    ) -> Tensor:
        q = activations[0]
        attended = batch.attention.attend(batch.cache(self._slot), q, self._scale, self._sinks)
        if self._spec.output_gate:
            attended = self._kernels.sigmoid_gate(attended, gate=activations[1])
        if self._spec.output_scale == 1:
            return self._o_proj(attended, residual)
        out = self._o_proj(attended) * self._spec.output_scale
        return out if residual is None else residual + out
