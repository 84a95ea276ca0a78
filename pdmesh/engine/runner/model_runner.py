"""Runs one rank's part of a step: the model, the sampler on rank 0, and any MTP head."""

import torch

from pdmesh.engine.runner.drafter import Drafter
from pdmesh.engine.runner.graphs import GraphRunner
from pdmesh.engine.runner.prompt_scorer import score_prompt
from pdmesh.engine.runner.sequence_sampler import sample_sequences
from pdmesh.engine.scheduler.steps import ModelInput, SequenceInput, SequenceOutput
from pdmesh.kv.device import synchronize_stream
from pdmesh.kv.geometry import GroupKind
from pdmesh.kv.memory import KvMemory
from pdmesh.layers.forward_batch import ForwardBatch
from pdmesh.models.interface import Model
from pdmesh.v1.sampling_pb2 import Token

PAGES_PER_BROADCAST = 64
NO_TOKEN = -1
"""Pads the lists of token ids that rank 0 broadcasts."""


class ModelRunner:
    def __init__(
        self,
        model: Model,
        kv_memory: KvMemory,
        graphs: GraphRunner | None = None,
        *,
        batched_sampling: bool | None = None,
    ) -> None:
        """Sampling is batched by default on a GPU, where each look at one row is a wait."""
        if batched_sampling is None:
            batched_sampling = kv_memory.device.type != "cpu"
        self._model = model
        self._kv_memory = kv_memory
        self.graphs = graphs
        self._drafter = Drafter(model, model.mtp_head, kv_memory) if model.mtp_head else None
        self._batched_sampling = batched_sampling
        self._last_tokens: dict[int, list[Token]] = {}
        """What the last step sampled, by each sequence's key."""

    @torch.inference_mode()
    def run(self, model_input: ModelInput) -> list[SequenceOutput]:
        """Runs a step. On return its KV is in the cache. Only rank 0's outputs count.

        Nothing reachable from `model_input` may be changed, here or in any callee: while rank 0
        runs, the event loop may still be pickling the same object for the other ranks.
        """
        model = self._model
        sequences = model_input.sequences
        self._broadcast_latents(model_input.arrived_pages)
        batch = model.prepare_batch(self._kv_memory, [sequence.span for sequence in sequences])
        token_ids = self._input_token_ids(batch, sequences)
        sampled = range(len(sequences))
        scored = [i for i, sequence in enumerate(sequences) if sequence.num_scores is not None]

        graphs = self.graphs
        hidden = graphs.run(batch, token_ids, model_input.shared_shape) if graphs else None
        if hidden is None:
            hidden, logits = model.forward(batch, token_ids, sampled, every_row=bool(scored))
        else:
            logits = model.logits(hidden)

        outputs = [SequenceOutput() for _ in sequences]
        for index in scored:
            rows = hidden[batch.first_rows[index] :]
            scores = score_prompt(model, sequences[index], rows, self._batched_sampling)
            outputs[index].scores = [score for score in scores if score]
            outputs[index].is_non_finite = not all(scores)
        if logits is not None:
            sample_sequences(logits, sequences, outputs, self._batched_sampling)

        if self._drafter or batch.has_draft_tokens:
            next_ids = self._next_token_ids(batch, sequences, outputs)
            batch.commit_states([len(ids) for ids in next_ids])
        if self._drafter:
            drafts = self._drafter.run(batch, model_input, hidden, next_ids)
            for output, draft_tokens in zip(outputs, drafts, strict=True):
                output.new_draft_tokens = draft_tokens
        synchronize_stream(self._kv_memory.device)
        self._last_tokens = {
            sequence.key: output.tokens for sequence, output in zip(sequences, outputs, strict=True)
        }
        return outputs

    def _input_token_ids(self, batch: ForwardBatch, sequences: list[SequenceInput]) -> list[int]:
        """Returns each row's token id.

        An overlapped step was scheduled before its tokens existed. They are those that the last
        step sampled, which only rank 0 knows.
        """
        parallel = self._model.parallel
        token_ids: list[int] = []
        has_overlapped = False
        for sequence in sequences:
            if sequence.token_ids:
                token_ids += sequence.token_ids
                continue
            has_overlapped = True
            if parallel.rank == 0:
                token_ids.append(self._last_tokens[sequence.key][0].id)
            else:
                token_ids.append(NO_TOKEN)
        if has_overlapped and parallel.size > 1:
            token_ids = parallel.broadcast(batch.int_tensor(token_ids)).tolist()
        return token_ids

    def _next_token_ids(
        self, batch: ForwardBatch, sequences: list[SequenceInput], outputs: list[SequenceOutput]
    ) -> list[list[int]]:
        """Returns, on every rank, the token that follows each accepted row of each sequence.

        Every row is accepted, except those of draft tokens that sampling rejected.
        """
        sampled_ids = [[token.id for token in output.tokens] for output in outputs]
        if sequences and self._model.parallel.size > 1:
            width = 1 + max(sequence.span.num_draft_tokens for sequence in sequences)
            sampled_ids = self._broadcast_ids(batch, sampled_ids, width)
        next_ids = []
        for sequence, ids in zip(sequences, sampled_ids, strict=True):
            num_known = sequence.span.rows - sequence.span.num_draft_tokens
            next_ids.append(sequence.token_ids[1:num_known] + (ids or [sequence.next_token]))
        return next_ids

    def _broadcast_ids(
        self, batch: ForwardBatch, id_lists: list[list[int]], width: int
    ) -> list[list[int]]:
        """Returns rank 0's lists, none of which is longer than `width`."""
        padded: list[int] = []
        for ids in id_lists:
            padded += ids + [NO_TOKEN] * (width - len(ids))
        rows = self._model.parallel.broadcast(batch.int_tensor(padded)).view(-1, width).tolist()
        return [[id_ for id_ in row if id_ != NO_TOKEN] for row in rows]

    def _broadcast_latents(self, pages: list[int]) -> None:
        """Copies these pages of a latent cache to all ranks. A handoff fills only rank 0's."""
        parallel = self._model.parallel
        if not pages or parallel.size == 1:
            return
        geometry = self._kv_memory.geometry
        for group, region in zip(geometry.groups, self._kv_memory.regions, strict=True):
            if group.kind is not GroupKind.LATENT:
                continue
            by_page = region.view(-1, geometry.page_bytes(group))
            all_pages = torch.tensor(pages, device=region.device)
            for some_pages in torch.split(all_pages, PAGES_PER_BROADCAST):
                received = parallel.broadcast(by_page[some_pages])
                if parallel.rank != 0:
                    by_page[some_pages] = received
