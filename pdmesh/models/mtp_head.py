"""One rank's shard of a checkpoint's multi-token-prediction (MTP) head."""

from collections.abc import Callable

import torch
from torch import Tensor

from pdmesh.layers.decoder_layer import DecoderLayer
from pdmesh.layers.embedding import VocabParallelEmbedding
from pdmesh.layers.forward_batch import ForwardBatch
from pdmesh.layers.weight_loader import WeightLoader
from pdmesh.models.spec import ModelSpec, MtpLayerSpec


class MtpLayer:
    """It implements `DraftLayer`."""

    def __init__(
        self,
        loader: WeightLoader,
        model: ModelSpec,
        spec: MtpLayerSpec,
        embedding: VocabParallelEmbedding,
        lm_head: Callable[[Tensor], Tensor | None],
        drafts: bool,
    ) -> None:
        hidden_size = loader.hidden_size
        self._embedding = embedding
        self._lm_head = lm_head
        self._passes_on_normed = model.mtp_reads_normed
        self._embedding_norm = loader.norm(spec.embedding_norm, hidden_size)
        self._hidden_norm = loader.norm(spec.hidden_norm, hidden_size)
        self._projection = loader.replicated(spec.projection, hidden_size, 2 * hidden_size)
        self._final_norm = loader.norm(spec.final_norm, hidden_size)
        slots = model.cache_slots(spec.layer)
        self._layer = DecoderLayer(loader, spec.layer, slots, cache_only=not drafts)

    def update_cache(self, token_ids: Tensor, hidden: Tensor, batch: ForwardBatch) -> list[Tensor]:
        embedded = self._embedding_norm(self._embedding(token_ids))
        joined = torch.cat([embedded, self._hidden_norm(hidden)], 1)
        return self._layer.update_cache(self._projection(joined), batch)

    def finish(
        self, activations: list[Tensor], batch: ForwardBatch
    ) -> tuple[Tensor, Tensor | None]:
        hidden = self._layer.finish(activations, batch)
        normed = self._final_norm(hidden)
        return (normed if self._passes_on_normed else hidden), self._lm_head(normed)


class MtpHead:
    """It implements `DraftHead`."""

    def __init__(
        self, layers: list[MtpLayer], input_norm: Callable[[Tensor], Tensor] | None
    ) -> None:
        self.layers = layers
        self._input_norm = input_norm

    def inputs(self, hidden: Tensor) -> Tensor:
        return self._input_norm(hidden) if self._input_norm else hidden
