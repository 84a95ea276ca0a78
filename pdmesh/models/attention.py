"""Grouped-query attention, for one rank's heads."""

from collections.abc import Sequence

from torch import Tensor

from pdmesh.kernels.base import DenseLayer, Linear, Norm
from pdmesh.models.parts import Outputs, Parts, elements
from pdmesh.models.passes import Pass
from pdmesh.models.spec import AttentionSpec


class GroupedAttention:
    def __init__(
        self, parts: Parts, spec: AttentionSpec, layer: str, slots: Sequence[tuple[int, int]]
    ) -> None:
        name, weights = f"{layer}.self_attn", parts.weights
        heads, kv_heads = parts.parallel.heads(spec.heads), parts.parallel.heads(spec.kv_heads)
        self._spec = spec
        self._kernels = parts.kernels
        (self._slot,) = slots
        self._rope = parts.rope(spec.rope, spec.key_dim)
        self._qk_norms = [
            parts.norm(f"{name}.{x}_norm", spec.key_dim) for x in "qk" if spec.qk_norm
        ]

        dims, names = (spec.key_dim, spec.value_dim), (f"{name}.k_proj", f"{name}.v_proj")
        query_dim = spec.key_dim + spec.value_dim * spec.output_gate  # A head's gate follows it.
        scales = weights.scales_by_head(names, spec.kv_heads, dims, parts.hidden)
        qkv = [Outputs(f"{name}.q_proj", spec.heads * query_dim, elements(heads, query_dim))]
        qkv += [
            Outputs(projection, spec.kv_heads * dim, elements(kv_heads, dim), row_scales)
            for projection, dim, row_scales in zip(names, dims, scales, strict=True)
        ]
        self._qkv = parts.outputs(qkv, parts.hidden, spec.qkv_bias)
        self._shapes = [(len(heads), query_dim), *((len(kv_heads), dim) for dim in dims)]
        self._widths = [count * dim for count, dim in self._shapes]
        mixed = spec.heads * spec.value_dim, elements(heads, spec.value_dim)
        self._output = parts.inputs(f"{name}.o_proj", *mixed, spec.output_bias)
        self._sinks = None
        if spec.sinks:
            key = f"{name}.sinks" if f"{name}.sinks" in weights else f"{name}.attention_sink_bias"
            self._sinks = parts.keep(weights.get(key, spec.heads)[heads])

    def as_dense(self, mixer_norm: Norm, mlp_norm: Norm, *mlp: Linear) -> DenseLayer | None:
        """Its layer, unless it has more to it than that can say."""
        spec, linears = self._spec, (self._qkv, self._output, *mlp)
        if spec.output_gate or spec.sinks or spec.value_scale != 1:
            return None
        own = self._rope, self._slot, self._shapes[0][0], spec.key_dim**-0.5
        return DenseLayer(mixer_norm, self._qk_norms, mlp_norm, linears, *own)

    def fill(self, x: Tensor, step: Pass) -> list[Tensor]:
        spec, rows, gate = self._spec, x.shape[0], list[Tensor]()
        blocks = zip(self._qkv(x).split_with_sizes(self._widths, 1), self._shapes, strict=True)
        q, k, v = (block.view(rows, *shape) for block, shape in blocks)
        if spec.output_gate:
            q, gate = q[..., : spec.key_dim].contiguous(), [q[..., spec.key_dim :].flatten(1)]
        if self._qk_norms:
            q, k = self._qk_norms[0](q), self._qk_norms[1](k)
        if spec.value_scale != 1:
            v = v * spec.value_scale
        cos_sin = step.cos_sin(self._rope)
        self._kernels.rotate(q, cos_sin)
        self._kernels.rotate(k, cos_sin)
        step.attention.write(step.cache(self._slot), k, v)
        return [q, *gate]

    def mix(self, carried: list[Tensor], step: Pass, residual: Tensor | None) -> Tensor:
        scale = self._spec.key_dim**-0.5
        mixed = step.attention.attend(step.cache(self._slot), carried[0], scale, self._sinks)
        if self._spec.output_gate:
            mixed = mixed * self._kernels.sigmoid(carried[1])
        return self._output(mixed, residual)
