"""Runs a checkpoint's multi-token-prediction (MTP) head after a step.

The head's layer k reads the model's hidden state at position i with the token at i + k + 1, and
predicts the token after that. It caches the pair at position i + k. So in every layer, the cache
at a position is final once the next token is known. That cache is a group like any other, and is
handed over, cached and retracted with the rest.

Draft token k comes from layer k. Further ones come from the last layer, run on its own output.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pdmesh.engine.runner.sampler import greedy_ids
from pdmesh.engine.scheduler.steps import ModelInput, SequenceInput
from pdmesh.kv.memory import KvMemory
from pdmesh.kv.spans import TokenSpan
from pdmesh.layers.forward_batch import ForwardBatch
from pdmesh.models.interface import DraftHead, Model


class _Tail(NamedTuple):
    """A sequence's last hidden states, which the later layers pair with its next step's tokens."""

    end: int
    first_row: int
    """Where they start among the hidden states of all the tails."""


@dataclass
class _Chain:
    """What the head reads for one sequence. Both lists grow as it drafts."""

    span: TokenSpan
    """The rows that the step accepted."""
    token_ids: list[int]
    """The token that follows each position, from the span's start."""
    hidden_rows: list[int]
    """For each position from the tail's start, which row of the hidden states is its own."""
    num_to_draft: int

    @property
    def draft_tokens(self) -> list[int]:
        return self.token_ids[self.span.rows :]


class Drafter:
    def __init__(self, model: Model, head: DraftHead, kv_memory: KvMemory) -> None:
        self._model = model
        self._head = head
        self._kv_memory = kv_memory
        self._last_layer = len(head.layers) - 1
        """This is also the length of a tail."""
        self._tails: dict[int, _Tail] = {}
        """The tail of each of the last step's sequences, by its key."""
        self._tail_hidden: Tensor | None = None

    def run(
        self,
        batch: ForwardBatch,
        model_input: ModelInput,
        hidden: Tensor,
        next_ids: list[list[int]],
    ) -> list[list[int]]:
        """Fills the head's cache for the accepted rows, and returns each sequence's draft tokens.

        `next_ids` has, for each sequence, the token that follows each of its accepted rows.
        """
        sequences = model_input.sequences
        chains, hidden = self._start_chains(batch, sequences, self._head.inputs(hidden), next_ids)
        if self._last_layer:
            self._tails = {}
            tail_rows: list[int] = []
            for sequence, chain in zip(sequences, chains, strict=True):
                self._tails[sequence.key] = _Tail(chain.span.end, len(tail_rows))
                tail_rows += chain.hidden_rows[-self._last_layer :]
            self._tail_hidden = hidden[batch.int_tensor(tail_rows)]
        # Replicas that share experts all run `draft_steps` passes, if need be with empty batches.
        for depth in range(max(len(self._head.layers), model_input.draft_steps)):
            hidden = self._run_pass(depth, chains, hidden, finishes=depth < model_input.draft_steps)
        return [chain.draft_tokens for chain in chains]

    def _start_chains(
        self,
        batch: ForwardBatch,
        sequences: list[SequenceInput],
        hidden: Tensor,
        next_ids: list[list[int]],
    ) -> tuple[list[_Chain], Tensor]:
        """Returns the chains, and the step's hidden states followed by the sequences' tails.

        A sequence that is new to this worker has no tail, and its first row stands in for one.
        That can cost a draft token its acceptance, and can't change an answer.
        """
        chains = []
        for sequence, first_row, ids in zip(sequences, batch.first_rows, next_ids, strict=False):
            span = sequence.span
            tail = self._tails.get(sequence.key)
            if tail and tail.end == span.start:
                tail_start = len(hidden) + tail.first_row
                rows = list(range(tail_start, tail_start + self._last_layer))
            else:
                rows = [first_row] * self._last_layer
            rows += range(first_row, first_row + len(ids))
            accepted = TokenSpan(span.start, span.start + len(ids), span.pages, span.is_prompt)
            chains.append(_Chain(accepted, list(ids), rows, sequence.num_to_draft))
        if self._tail_hidden is not None:
            hidden = torch.cat([hidden, self._tail_hidden])
        return chains, hidden

    def _run_pass(self, depth: int, chains: list[_Chain], hidden: Tensor, finishes: bool) -> Tensor:
        """Runs one layer, and drafts token `depth`. Returns `hidden` with any rows that it adds."""
        is_repeat = depth > self._last_layer
        layer_index = min(depth, self._last_layer)
        layer = self._head.layers[layer_index]
        if is_repeat:
            chains = [chain for chain in chains if chain.num_to_draft > depth]
        spans = []
        token_ids: list[int] = []
        rows: list[int] = []
        offset = self._last_layer - layer_index
        for chain in chains:
            span = chain.span
            end = span.rows + depth if chain.num_to_draft > depth else span.rows
            start = end - 1 if is_repeat else 0
            is_prompt = span.is_prompt and not is_repeat
            spans.append(TokenSpan(span.start + start, span.start + end, span.pages, is_prompt))
            token_ids += chain.token_ids[start:end]
            rows += chain.hidden_rows[offset + start : offset + end]
        batch = self._model.prepare_batch(self._kv_memory, spans)
        inputs = hidden[batch.int_tensor(rows)]
        activations = layer.update_cache(batch.int_tensor(token_ids), inputs, batch)
        if not finishes:
            return hidden

        drafting = [index for index, chain in enumerate(chains) if chain.num_to_draft > depth]
        batch, last_rows = batch.logit_rows(drafting)
        outputs, logits = layer.finish([tensor[last_rows] for tensor in activations], batch)
        # A rank without logits needs only a buffer for the broadcast.
        drafted = batch.int_tensor([0] * len(drafting)) if logits is None else greedy_ids(logits)
        drafted = self._model.parallel.broadcast(drafted)
        for index, token_id in zip(drafting, drafted.tolist(), strict=True):
            chains[index].token_ids.append(token_id)
        if layer_index < self._last_layer:
            return hidden
        for row, index in enumerate(drafting, len(hidden)):
            chains[index].hidden_rows.append(row)
        return torch.cat([hidden, outputs])
