"""One rank's part of a whole model, over any kernels."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pdmesh.kernels.base import Stack
from pdmesh.kv.geometry import GroupKind
from pdmesh.kv.pool import KvPool, Scales
from pdmesh.kv.spans import Span
from pdmesh.models.layer import Layer
from pdmesh.models.parts import Outputs, Parts
from pdmesh.models.passes import MakeAttention, Pass
from pdmesh.models.spec import HeadSpec


class Head:
    """From the hidden state at one token and the token after it, predicts the token after that."""

    def __init__(self, parts: Parts, spec: HeadSpec, drafts: bool) -> None:
        hidden = parts.hidden
        self._norms = [parts.norm(name, hidden) for name in (spec.embedding_norm, spec.hidden_norm)]
        self._projection = parts.outputs(
            [Outputs(spec.projection, hidden, range(hidden))], 2 * hidden
        )
        self._final_norm = parts.norm(spec.final_norm, hidden)
        self._layer = Layer(parts, spec.layer, fills_only=not drafts)

    def fill(self, embedded: Tensor, hidden: Tensor, step: Pass) -> list[Tensor]:
        both = torch.cat([self._norms[0](embedded), self._norms[1](hidden)], 1)
        return self._layer.fill(self._projection(both), step)

    def finish(self, carried: list[Tensor], step: Pass) -> Tensor:
        return self._final_norm(self._layer.finish(carried, step))


class Decoder:
    """The vocabulary is split among the ranks too."""

    def __init__(
        self,
        parts: Parts,
        attention: MakeAttention | None = None,
        drafts: bool = False,
        progress: Callable[[range], Iterable[int]] = iter,
    ) -> None:
        """Unless it `drafts`, it loads only as much of any head as fills that head's cache."""
        spec, weights, kernels = parts.spec, parts.weights, parts.kernels
        self.parallel = parts.parallel
        self._kernels = kernels
        self._attention = attention or kernels.attention
        self._vocab_size = spec.config.vocab_size
        self._tokens = own = self.parallel.part(self._vocab_size)
        shape = self._vocab_size, parts.hidden
        table = weights.get("model.embed_tokens.weight", *shape)
        self._embedding = self._lm_head = parts.linear(table[own.start : own.stop])
        del table
        weights.unmap()
        if not spec.config.tie_word_embeddings:
            self._lm_head = parts.linear(weights.matrix("lm_head", *shape, own))
        self._norm = parts.norm("model.norm", parts.hidden)
        self._layers = [Layer(parts, spec.layers[i]) for i in progress(range(len(spec.layers)))]
        self.head = Head(parts, spec.head, drafts) if spec.head else None
        self._stacks: dict[KvPool, Stack | None] = {}
        self.kv_scales = _kv_scales(parts)
        weights.unmap()

    def begin(self, pool: KvPool, spans: Sequence[Span]) -> Pass:
        return Pass(self._kernels, self._attention, self.parallel, pool, spans)

    def _stack(self, pool: KvPool) -> Stack | None:
        """The layers as one operation, if they are all dense and the kernels have one."""
        if pool not in self._stacks:
            dense = [found for layer in self._layers if (found := layer.as_dense())]
            is_whole = len(dense) == len(self._layers)
            self._stacks[pool] = self._kernels.stack(dense, pool) if is_whole else None
        return self._stacks[pool]

    def embed(self, ids: Tensor) -> Tensor:
        if self.parallel.size == 1:
            return self._embedding.rows(ids)
        places = ids - self._tokens.start
        own = places.clamp(0, len(self._tokens) - 1)
        return self.parallel.sum(self._embedding.rows(own) * (own == places)[:, None])

    def logits(self, hidden: Tensor) -> Tensor | None:
        """Only the first rank gets them, and only if there are any."""
        if not len(hidden):
            return None
        return self.parallel.gather_columns(self._lm_head(hidden), self._vocab_size)

    def _through(self, x: Tensor, step: Pass, count: int) -> Tensor:
        """The first `count` layers."""
        if not (
            step.spans and (stack := self._stack(step.pool)) and stack(x, step.attention, count)
        ):
            for layer in self._layers[:count]:
                x = layer.finish(layer.fill(x, step), step)
        return x

    def hidden_states(self, step: Pass, ids: Tensor) -> Tensor:
        """Caches every token, and gives every row's last hidden state."""
        return self._norm(self._through(self.embed(ids), step, len(self._layers)))

    def forward(
        self, step: Pass, token_ids: Sequence[int], wanted: Sequence[int], every_row: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """Caches every token, and gives the logits at the ends (see Pass) of the `wanted` spans.

        Before them come the last hidden states, which are every row's if asked, or with a head.
        """
        ids, last = step.indices(token_ids), self._layers[-1]
        if len(wanted) == len(token_ids) and self.parallel.num_replicas == 1:
            hidden = self.hidden_states(step, ids)
            return hidden, self.logits(hidden)
        x = self._through(self.embed(ids), step, len(self._layers) - 1)
        carried, (ends, rows) = last.fill(x, step), step.ends(wanted)
        if self.head or every_row:
            # Replicas that share experts must all count their rows again, as `ends` makes them.
            hidden = self._norm(last.finish(carried, step if self.head else replace(step)))
            return hidden, self.logits(hidden[rows])
        # With its cache filled, the last layer matters only to the logits.
        if len(rows) < len(x) or self.parallel.num_replicas > 1:
            carried, step = [part[rows] for part in carried], ends
        hidden = self._norm(last.finish(carried, step))
        return hidden, self.logits(hidden)


def _kv_scales(parts: Parts) -> Scales:
    groups = parts.spec.cache_groups
    scales = [[(1.0, 1.0)] * group.num_layers for group in groups]
    for layer in parts.spec.all_layers:
        name = f"{layer.prefix}.self_attn"
        key, value = (
            parts.weights.scale(f"{name}.{x}_scale", f"{name}.{x}_proj.{x}_scale") for x in "kv"
        )
        for group, place in parts.spec.cache_slots(layer):
            scales[group][place] = key, (key if groups[group].kind is GroupKind.LATENT else value)
    return scales
