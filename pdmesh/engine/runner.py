"""Runs one step: the model, then the sampler."""

import torch

from pdmesh.engine.sampler import sample
from pdmesh.engine.sequence import Work
from pdmesh.kernels.base import Span
from pdmesh.kv.pool import KvPool
from pdmesh.models.decoder import Decoder
from pdmesh.v1.sampling_pb2 import Token


class Runner:
    def __init__(self, model: Decoder, pool: KvPool) -> None:
        self._model = model
        self.pool = pool

    @torch.inference_mode()
    def run(self, step: list[Work]) -> list[Token | None]:
        """Each part's new token, if it has one. On return the step's KV is in the pool."""
        token_ids = [id_ for work in step for id_ in work.sequence.tokens[work.start : work.end]]
        spans = [Span(work.start, work.end, work.sequence.pages) for work in step]
        wanted = [index for index, work in enumerate(step) if work.samples]
        logits = self._model.forward(self.pool, token_ids, spans, wanted)
        tokens: dict[int, Token] = {}
        if logits is not None:
            settings = [step[index].sequence.sampling for index in wanted]
            drawn = sample(logits, settings, [step[index].end for index in wanted])
            tokens = dict(zip(wanted, drawn, strict=True))
        if self.pool.device.type == "cuda":
            torch.cuda.synchronize(self.pool.device)  # A peer may read the pages at once.
        return [tokens.get(index) for index in range(len(step))]
