"""One rank's shard of a model in any of pdmesh's own families, over any kernels."""

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from pdmesh.kernels.fusion import LayerStack
from pdmesh.kv.geometry import GroupKind
from pdmesh.kv.memory import KvMemory, Scales
from pdmesh.kv.spans import TokenSpan
from pdmesh.layers.checkpoint_tensors import CheckpointTensors
from pdmesh.layers.decoder_layer import DecoderLayer
from pdmesh.layers.embedding import VocabParallelEmbedding
from pdmesh.layers.forward_batch import ForwardBatch, MakeAttention
from pdmesh.layers.weight_loader import WeightLoader
from pdmesh.models.mtp_head import MtpHead, MtpLayer
from pdmesh.models.spec import ModelSpec


class Decoder:
    """It implements `Model`. The vocabulary is split among the ranks, like the layers."""

    def __init__(
        self,
        spec: ModelSpec,
        loader: WeightLoader,
        attention: MakeAttention,
        drafts: bool,
        progress: Callable[[range], Iterable[int]],
    ) -> None:
        self.parallel = loader.parallel
        self._kernels = loader.kernels
        self._attention = attention
        self._vocab_size = spec.vocab_size
        self._embedding_scale = spec.embedding_scale
        self._logit_scale = spec.logit_scale
        self._has_state = spec.has_recurrent_state
        self._embedding = VocabParallelEmbedding(loader, "model.embed_tokens", self._vocab_size)
        loader.tensors.unmap()
        self._lm_head = self._embedding.table
        if not spec.config.tie_word_embeddings:
            rows = self._embedding.token_range
            self._lm_head = loader.vocabulary_linear(
                loader.tensors.matrix("lm_head", self._vocab_size, loader.hidden_size, rows)
            )
        self._norm = loader.norm("model.norm", loader.hidden_size)
        self._layers = []
        for index in progress(range(len(spec.layers))):
            layer = spec.layers[index]
            self._layers.append(DecoderLayer(loader, layer, spec.cache_slots(layer)))
        self.mtp_head: MtpHead | None = None
        if spec.mtp_layers:
            mtp_layers = [
                MtpLayer(loader, spec, each, self._embedding, self._logits_of_normed, drafts)
                for each in spec.mtp_layers
            ]
            self.mtp_head = MtpHead(mtp_layers, self._norm if spec.mtp_reads_normed else None)
        self._stacks: dict[KvMemory, LayerStack | None] = {}
        self.kv_scales = _read_kv_scales(spec, loader.tensors)
        loader.tensors.unmap()

    def prepare_batch(self, kv_memory: KvMemory, spans: Sequence[TokenSpan]) -> ForwardBatch:
        return ForwardBatch(self._kernels, self._attention, self.parallel, kv_memory, spans)

    def hidden_states(self, batch: ForwardBatch, token_ids: Tensor) -> Tensor:
        return self._run_layers(self._embed(token_ids), batch, len(self._layers))

    def logits(self, hidden: Tensor) -> Tensor | None:
        return self._logits_of_normed(self._norm(hidden)) if len(hidden) else None

    def forward(
        self,
        batch: ForwardBatch,
        token_ids: Sequence[int],
        sampled: Sequence[int],
        every_row: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        ids = batch.int_tensor(token_ids)
        if len(sampled) == len(token_ids):
            hidden = self.hidden_states(batch, ids)
            return hidden, self.logits(hidden)

        x = self._run_layers(self._embed(ids), batch, len(self._layers) - 1)
        last_layer = self._layers[-1]
        activations = last_layer.update_cache(x, batch)
        logit_batch, logit_rows = batch.logit_rows(sampled)
        if self.mtp_head or every_row:
            hidden = last_layer.finish(activations, batch)
            return hidden, self.logits(hidden[logit_rows])

        # With its cache filled, the last layer matters only to the rows that need logits.
        if len(logit_rows) < len(x):
            activations = [tensor[logit_rows] for tensor in activations]
            batch = logit_batch
        hidden = last_layer.finish(activations, batch)
        return hidden, self.logits(hidden)

    def _embed(self, token_ids: Tensor) -> Tensor:
        x = self._embedding(token_ids)
        return x if self._embedding_scale == 1 else x * self._embedding_scale

    def _logits_of_normed(self, normed: Tensor) -> Tensor | None:
        if not len(normed):
            return None
        if self._logit_scale != 1:
            normed = normed * self._logit_scale
        return self.parallel.gather_columns(self._lm_head(normed), self._vocab_size)

    def _run_layers(self, x: Tensor, batch: ForwardBatch, num_layers: int) -> Tensor:
        """Takes x through the first `num_layers` layers, in one call where the kernels can."""
        if stack := self._stack(batch):
            recurrence = batch.recurrence if self._has_state else None
            if stack(x, batch.attention, recurrence, num_layers):
                return x
        for layer in self._layers[:num_layers]:
            x = layer.finish(layer.update_cache(x, batch), batch)
        return x

    def _stack(self, batch: ForwardBatch) -> LayerStack | None:
        """Returns the layers as one operation, if the kernels have one that suits the batch.

        Ranks exchange sums between the layers. And once draft tokens are verified, a recurrence
        runs again on its inputs, which a stack doesn't keep.
        """
        if self.parallel.world_size > 1 or not batch.spans:
            return None
        if self._has_state and batch.has_draft_tokens:
            return None
        kv_memory = batch.kv_memory
        if kv_memory not in self._stacks:
            layers = [layer.describe() for layer in self._layers]
            self._stacks[kv_memory] = self._kernels.stack(layers, kv_memory)
        return self._stacks[kv_memory]


def _read_kv_scales(spec: ModelSpec, tensors: CheckpointTensors) -> Scales:
    groups = spec.cache_groups
    scales = [[(1.0, 1.0)] * group.num_layers for group in groups]
    for layer in spec.all_layers:
        name = f"{layer.prefix}.self_attn"
        key_scale = tensors.optional_scale(f"{name}.k_scale", f"{name}.k_proj.k_scale")
        value_scale = tensors.optional_scale(f"{name}.v_scale", f"{name}.v_proj.v_scale")
        for slot in spec.cache_slots(layer):
            is_latent = groups[slot.group].kind is GroupKind.LATENT  # Its values are its keys.
            scales[slot.group][slot.layer] = key_scale, (key_scale if is_latent else value_scale)
    return scales
