"""What the model runner needs from a model, however that model is built."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from pdmesh.kv.memory import KvMemory, Scales
from pdmesh.kv.spans import TokenSpan
from pdmesh.layers.forward_batch import ForwardBatch
from pdmesh.layers.parallel import Parallel


class DraftLayer(Protocol):
    """From a hidden state and a later token, predicts the token after that one."""

    def update_cache(self, token_ids: Tensor, hidden: Tensor, batch: ForwardBatch) -> list[Tensor]:
        """Caches every row, and returns the activations for `finish`, each by row."""

    def finish(
        self, activations: list[Tensor], batch: ForwardBatch
    ) -> tuple[Tensor, Tensor | None]:
        """Returns hidden states that `update_cache` can read, and logits as `Model.logits` does.

        It may be given only some of the rows.
        """


class DraftHead(Protocol):
    @property
    def layers(self) -> Sequence[DraftLayer]:
        """Each layer looks one token further ahead than the one before it."""

    def inputs(self, hidden: Tensor) -> Tensor:
        """Turns the model's hidden states into those that the layers read."""


class Model(Protocol):
    """One rank's shard of a causal language model. All ranks of a replica get the same calls.

    A model never changes the token spans or the token ids that it is given.
    """

    @property
    def parallel(self) -> Parallel: ...

    @property
    def kv_scales(self) -> Scales:
        """The scales that its KvMemory must be made with."""

    @property
    def mtp_head(self) -> DraftHead | None: ...

    def prepare_batch(self, kv_memory: KvMemory, spans: Sequence[TokenSpan]) -> ForwardBatch: ...

    def hidden_states(self, batch: ForwardBatch, token_ids: Tensor) -> Tensor:
        """Caches every token, and returns every row's last hidden state, as `logits` takes it.

        A CUDA graph captures this call.
        """

    def logits(self, hidden: Tensor) -> Tensor | None:
        """Returns [row, vocabulary] on rank 0. Other ranks get None, and so does an empty input."""

    def forward(
        self,
        batch: ForwardBatch,
        token_ids: Sequence[int],
        sampled: Sequence[int],
        every_row: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Caches every token. Returns the last hidden states, and the sampled spans' logits.

        `sampled` has the indices of those token spans, and the logits are for their
        `batch.logit_rows`. The hidden states are those of every row if `every_row` is set or the
        model has an MTP head. Otherwise the caller ignores them.
        """
