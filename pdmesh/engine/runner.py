"""Runs one rank's part of a step: the model, then on rank 0 the sampler."""

import torch

from pdmesh.engine.sampler import sample
from pdmesh.engine.sequence import Batch
from pdmesh.kv.pool import KvPool
from pdmesh.models.decoder import Decoder
from pdmesh.v1.sampling_pb2 import Token


class Runner:
    def __init__(self, model: Decoder, pool: KvPool) -> None:
        self._model = model
        self._pool = pool

    @torch.inference_mode()
    def run(self, batch: Batch) -> list[Token]:
        """A token for each wanted span. On return the step's KV is in the pool."""
        logits = self._model.forward(self._pool, batch.token_ids, batch.spans, batch.wanted)
        positions = [batch.spans[index].end for index in batch.wanted]
        tokens = [] if logits is None else sample(logits, batch.samplings, positions)
        self._pool.settle()
        return tokens
