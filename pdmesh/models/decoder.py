"""The decoder that Llama, Mistral and Qwen share, over any kernels."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from pdmesh.kernels.base import Attention, Kernels, Span
from pdmesh.kv.pool import KvPool, LayerCache
from pdmesh.models.rope import rope_table
from pdmesh.models.spec import DecoderSpec
from pdmesh.models.weights import Weights


class Norm:
    def __init__(self, kernels: Kernels, weight: Tensor, epsilon: float) -> None:
        self._kernels = kernels
        self._weight = weight.to(kernels.device, kernels.dtype, copy=True)
        self._epsilon = epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self._weight, self._epsilon)


class Layer:
    def __init__(self, spec: DecoderSpec, weights: Weights, kernels: Kernels, index: int) -> None:
        config, prefix = spec.config, f"model.layers.{index}"
        hidden, inner = config.hidden_size, config.intermediate_size
        q_width = config.num_attention_heads * spec.head_dim
        kv_width = spec.num_kv_heads * spec.head_dim

        def norm(name: str, width: int) -> Norm:
            return Norm(kernels, weights.get(f"{prefix}.{name}.weight", width), config.rms_norm_eps)

        self._kernels = kernels
        self._heads = [config.num_attention_heads, spec.num_kv_heads, spec.num_kv_heads]
        self._head_dim = spec.head_dim
        self.cache_slot = spec.cache_slot(index)
        self._attention_norm = norm("input_layernorm", hidden)
        self._mlp_norm = norm("post_attention_layernorm", hidden)
        self._qk_norms = [norm(f"self_attn.{x}_norm", spec.head_dim) for x in "qk" if spec.qk_norm]
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        qkv = {"q_proj": q_width, "k_proj": kv_width, "v_proj": kv_width}
        gate_up = {"gate_proj": inner, "up_proj": inner}
        self._qkv = kernels.linear(*weights.projection(attention, qkv, hidden, spec.qkv_bias))
        self._output = kernels.linear(
            *weights.projection(attention, {"o_proj": hidden}, q_width, spec.output_bias)
        )
        self._gate_up = kernels.gated_linear(
            *weights.projection(mlp, gate_up, hidden, spec.mlp_bias)
        )
        self._down = kernels.linear(
            *weights.projection(mlp, {"down_proj": hidden}, inner, spec.mlp_bias)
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
        x = self._output(attention.attend(cache, q, self._head_dim**-0.5), residual=x)
        return self._down(self._gate_up(self._mlp_norm(x)), residual=x)


class Decoder:
    def __init__(
        self,
        spec: DecoderSpec,
        weights: Weights,
        kernels: Kernels,
        context_length: int,
        progress: Callable[[range], Iterable[int]] = iter,
    ) -> None:
        config = spec.config
        self._kernels = kernels
        shape = config.vocab_size, config.hidden_size
        self._embedding = kernels.linear(weights.get("model.embed_tokens.weight", *shape))
        self._head = self._embedding
        if not config.tie_word_embeddings:
            self._head = kernels.linear(weights.get("lm_head.weight", *shape))
        self._layers = [
            Layer(spec, weights, kernels, index)
            for index in progress(range(config.num_hidden_layers))
        ]
        self._norm = Norm(kernels, weights.get("model.norm.weight", shape[1]), config.rms_norm_eps)
        table = rope_table(config.rope_parameters, spec.head_dim, context_length)
        self._cos_sin = table.to(kernels.device, kernels.dtype)

    def forward(
        self, pool: KvPool, token_ids: Sequence[int], spans: Sequence[Span], wanted: Sequence[int]
    ) -> Tensor | None:
        """Caches every token, and returns the logits after each span whose index is `wanted`."""
        kernels, page_size = self._kernels, pool.geometry.page_size
        positions = [position for span in spans for position in range(span.start, span.end)]
        cos_sin = self._cos_sin[torch.tensor(positions, device=kernels.device)]
        x = self._embedding.rows(torch.tensor(token_ids, device=kernels.device))
        attention = kernels.attention(spans, page_size)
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
                last_tokens = [Span(spans[i].end - 1, spans[i].end, spans[i].pages) for i in wanted]
                attention = kernels.attention(last_tokens, page_size)
            x = layer.mix(x, q, attention, cache)
        return self._head(self._norm(x))
