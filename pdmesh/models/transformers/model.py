"""A model that transformers has built, behind the interface that the model runner uses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from pdmesh.kernels.base import Kernels
from pdmesh.kv.memory import KvMemory, Scales
from pdmesh.kv.spans import TokenSpan
from pdmesh.layers.forward_batch import ForwardBatch, MakeAttention
from pdmesh.layers.parallel import Parallel
from pdmesh.models.transformers.attention import PagedAttention, attending, take_over_attention
from pdmesh.models.transformers.spec import TransformersSpec


class TransformersModel:
    """It implements `Model`, on one rank.

    What follows the backbone differs by model, and may scale or cap the logits. So `logits` runs
    the whole model, whose backbone then returns hidden states that it has been given.
    """

    mtp_head = None
    kv_scales: Scales = ()

    def __init__(
        self,
        model: PreTrainedModel,
        spec: TransformersSpec,
        kernels: Kernels,
        attention: MakeAttention,
    ) -> None:
        self.parallel = Parallel()
        self._model = model
        self._kernels = kernels
        self._attention = attention
        self._slots = spec.cache_slots
        self._backbone = model.get_submodule(spec.backbone)
        self._output_class: Any = None
        take_over_attention(model)

    def prepare_batch(self, kv_memory: KvMemory, spans: Sequence[TokenSpan]) -> ForwardBatch:
        return ForwardBatch(self._kernels, self._attention, self.parallel, kv_memory, spans)

    def hidden_states(self, batch: ForwardBatch, token_ids: Tensor) -> Tensor:
        attention = PagedAttention(batch, self._slots)
        with attending(attention):
            output = self._backbone(
                input_ids=token_ids[:, None], position_ids=batch.positions[:, None], use_cache=False
            )
        if attention.num_calls != len(self._slots):
            raise RuntimeError(
                f"the model called attention {attention.num_calls} times, not {len(self._slots)}"
            )
        self._output_class = type(output)
        hidden: Tensor = output.last_hidden_state[:, 0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor | None:
        if not len(hidden):
            return None
        given = self._output_class(last_hidden_state=hidden[:, None])
        unread_ids = hidden.new_zeros((len(hidden), 1), dtype=torch.int64)
        self._backbone.forward = lambda *_, **__: given
        try:
            logits: Tensor = self._model(input_ids=unread_ids, use_cache=False).logits[:, 0]
        finally:
            del self._backbone.forward
        return logits

    def forward(
        self,
        batch: ForwardBatch,
        token_ids: Sequence[int],
        sampled: Sequence[int],
        every_row: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        hidden = self.hidden_states(batch, batch.int_tensor(token_ids))
        if len(sampled) == len(token_ids):
            return hidden, self.logits(hidden)
        _, logit_rows = batch.logit_rows(sampled)
        return hidden, self.logits(hidden[logit_rows])
