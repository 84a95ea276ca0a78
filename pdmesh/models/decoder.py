"""The decoder that Llama, Mistral and Qwen share, over any kernels."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from pdmesh.kernels.base import Attention, Kernels
from pdmesh.kv.allocator import Span
from pdmesh.kv.pool import KvPool, LayerCache, Scales
from pdmesh.models.parallel import TensorParallel
from pdmesh.models.rope import rope_table
from pdmesh.models.spec import DecoderSpec
from pdmesh.models.weights import Weights

WHOLE = TensorParallel()


class Norm:
    def __init__(self, kernels: Kernels, weight: Tensor, epsilon: float) -> None:
        self._kernels = kernels
        self._weight = weight.to(kernels.device, kernels.dtype, copy=True)
        self._epsilon = epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self._weight, self._epsilon)


class Layer:
    """One rank's heads, and its part of the MLP."""

    def __init__(
        self, spec: DecoderSpec, weights: Weights, kernels: Kernels, tp: TensorParallel, index: int
    ) -> None:
        config, prefix = spec.config, f"model.layers.{index}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        hidden, inner, dim = config.hidden_size, config.intermediate_size, spec.head_dim

        def norm(name: str, width: int) -> Norm:
            return Norm(kernels, weights.get(f"{prefix}.{name}.weight", width), config.rms_norm_eps)

        self._kernels = kernels
        self._tp = tp
        self._head_dim = dim
        self.cache_slot = spec.cache_slot(index)
        self.kv_scales = (
            weights.scale(f"{attention}.k_scale", f"{attention}.k_proj.k_scale"),
            weights.scale(f"{attention}.v_scale", f"{attention}.v_proj.v_scale"),
        )
        self._attention_norm = norm("input_layernorm", hidden)
        self._mlp_norm = norm("post_attention_layernorm", hidden)
        self._qk_norms = [norm(f"self_attn.{x}_norm", dim) for x in "qk" if spec.qk_norm]

        q_heads = tp.part(config.num_attention_heads)
        kv_heads = spec.cache_groups[self.cache_slot[0]].on_rank(tp.rank, tp.size).heads
        self._heads = [len(q_heads), len(kv_heads), len(kv_heads)]
        q = config.num_attention_heads * dim, range(q_heads.start * dim, q_heads.stop * dim)
        kv = spec.num_kv_heads * dim, range(kv_heads.start * dim, kv_heads.stop * dim)
        units = inner, tp.part(inner)
        qkv = {"q_proj": q, "k_proj": kv, "v_proj": kv}
        gate_up = {"gate_proj": units, "up_proj": units}
        self._qkv = kernels.linear(*weights.outputs(attention, qkv, hidden, spec.qkv_bias))
        self._output = kernels.linear(
            *weights.inputs(f"{attention}.o_proj", hidden, *q, spec.output_bias)
        )
        self._gate_up = kernels.gated_linear(*weights.outputs(mlp, gate_up, hidden, spec.mlp_bias))
        self._down = kernels.linear(
            *weights.inputs(f"{mlp}.down_proj", hidden, *units, spec.mlp_bias)
        )

    def fill_cache(
        self, x: Tensor, cos_sin: Tensor, attention: Attention, cache: LayerCache
    ) -> Tensor:
        """Stores the keys and values of x, [row, hidden], and returns its queries."""
        qkv = self._qkv(self._attention_norm(x)).view(x.shape[0], -1, self._head_dim)
        q, k, v = qkv.split_with_sizes(self._heads, 1)  # Each is [row, head, dim].
        if self._qk_norms:
            q, k = self._qk_norms[0](q), self._qk_norms[1](k)
        self._kernels.rotate(q, cos_sin)
        self._kernels.rotate(k, cos_sin)
        attention.write(cache, k, v)
        return q

    def mix(self, x: Tensor, q: Tensor, attention: Attention, cache: LayerCache) -> Tensor:
        """The rest of the layer: attention and the MLP."""
        tp, mixed = self._tp, attention.attend(cache, q, self._head_dim**-0.5)
        x = tp.sum(self._output(mixed, residual=None if tp.rank else x))
        return tp.sum(self._down(self._gate_up(self._mlp_norm(x)), residual=None if tp.rank else x))


class Decoder:
    def __init__(
        self,
        spec: DecoderSpec,
        weights: Weights,
        kernels: Kernels,
        context_length: int,
        tp: TensorParallel = WHOLE,
        attention: Callable[[Sequence[Span], int], Attention] | None = None,
        progress: Callable[[range], Iterable[int]] = iter,
    ) -> None:
        config = spec.config
        self._kernels = kernels
        self._tp = tp
        self._attention = attention or kernels.attention
        shape = config.vocab_size, config.hidden_size
        self._embedding = kernels.linear(weights.get("model.embed_tokens.weight", *shape))
        self._head = self._embedding
        if not config.tie_word_embeddings and not tp.rank:
            self._head = kernels.linear(weights.get("lm_head.weight", *shape))
        self._layers = [
            Layer(spec, weights, kernels, tp, index)
            for index in progress(range(config.num_hidden_layers))
        ]
        self._norm = Norm(kernels, weights.get("model.norm.weight", shape[1]), config.rms_norm_eps)
        table = rope_table(config.rope_parameters, spec.head_dim, context_length)
        self._cos_sin = table.to(kernels.device, kernels.dtype)
        self.kv_scales: Scales = [
            [layer.kv_scales for layer in self._layers if layer.cache_slot[0] == group]
            for group in range(len(spec.cache_groups))
        ]

    def forward(
        self, pool: KvPool, token_ids: Sequence[int], spans: Sequence[Span], wanted: Sequence[int]
    ) -> Tensor | None:
        """Caches every token. Rank 0 returns the logits after the spans that are `wanted`."""
        kernels, page_size = self._kernels, pool.geometry.page_size
        positions = [position for span in spans for position in range(span.start, span.end)]
        cos_sin = self._cos_sin[torch.tensor(positions, device=kernels.device)]
        x = self._embedding.rows(torch.tensor(token_ids, device=kernels.device))
        attention = self._attention(spans, page_size)
        for layer in self._layers:
            group, slot = layer.cache_slot
            cache = pool.layers[group][slot]
            q = layer.fill_cache(x, cos_sin, attention, cache)
            if layer is self._layers[-1] and len(wanted) < len(token_ids):
                # With its keys and values stored, the last layer matters only to the logits.
                if not wanted:
                    return None
                ends = list(accumulate(span.end - span.start for span in spans))
                rows = torch.tensor([ends[i] - 1 for i in wanted], device=kernels.device)
                x, q = x[rows], q[rows]
                last_tokens = [replace(spans[i], start=spans[i].end - 1) for i in wanted]
                attention = self._attention(last_tokens, page_size)
            x = layer.mix(x, q, attention, cache)
        return None if self._tp.rank else self._head(self._norm(x))
