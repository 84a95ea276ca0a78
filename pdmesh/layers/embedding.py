"""The token embedding, for one rank's shard of the vocabulary."""

from torch import Tensor

from pdmesh.layers.weight_loader import WeightLoader


class VocabParallelEmbedding:
    def __init__(self, loader: WeightLoader, name: str, vocab_size: int) -> None:
        self._parallel = loader.parallel
        self.token_range = loader.parallel.shard(vocab_size)
        weight = loader.tensors.get(f"{name}.weight", vocab_size, loader.hidden_size)
        own_rows = weight[self.token_range.start : self.token_range.stop]
        self.table = loader.vocabulary_linear(own_rows)
        """With tied weights, this table is also the LM head."""

    def __call__(self, token_ids: Tensor) -> Tensor:
        if self._parallel.size == 1:
            return self.table.rows(token_ids)
        offsets = token_ids - self.token_range.start
        rows = offsets.clamp(0, len(self.token_range) - 1)
        is_in_shard = rows == offsets
        return self._parallel.sum(self.table.rows(rows) * is_in_shard[:, None])
