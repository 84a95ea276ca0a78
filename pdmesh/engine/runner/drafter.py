"""Runs a checkpoint's multi-token-prediction (MTP) head after a step.

The MTP head's cache at a position is made from the hidden state there and the next token. That
cache is a group like any other, so it is handed over, cached and retracted with the rest.
"""

from torch import Tensor

from pdmesh.engine.runner.sampler import greedy_ids
from pdmesh.engine.scheduler.steps import ModelInput
from pdmesh.kv.spans import TokenSpan
from pdmesh.layers.forward_batch import ForwardBatch
from pdmesh.models.interface import Model


def run_mtp_head(
    model: Model,
    batch: ForwardBatch,
    model_input: ModelInput,
    hidden: Tensor,
    next_ids: list[list[int]],
) -> list[list[int]]:
    """Fills the MTP head's cache for the accepted rows, and returns each sequence's draft tokens.

    `next_ids` has, for each sequence, the token that follows each of its accepted rows.
    """
    head = model.mtp_head
    sequences = model_input.sequences
    drafts: list[list[int]] = [[] for _ in sequences]
    if head is None:
        return drafts
    spans, hidden, token_ids = _accepted_rows(batch, hidden, next_ids)
    drafting = list(range(len(sequences)))  # For each token span, the index of its sequence.

    def spans_that_draft(depth: int) -> list[int]:
        return [i for i, index in enumerate(drafting) if sequences[index].num_to_draft > depth]

    # Replicas that share experts all run `draft_steps` passes, if need be with empty batches.
    for depth in range(max(1, model_input.draft_steps)):
        batch = model.prepare_batch(batch.kv_memory, spans)
        activations = head.update_cache(token_ids, hidden, batch)
        if not model_input.draft_steps:
            break
        selected = spans_that_draft(depth)
        drafting = [drafting[i] for i in selected]
        batch, last_rows = batch.logit_rows(selected)
        hidden = head.finish([tensor[last_rows] for tensor in activations], batch)
        token_ids = _greedy_on_every_rank(model, batch, hidden)
        for index, token_id in zip(drafting, token_ids.tolist(), strict=True):
            drafts[index].append(token_id)

        selected = spans_that_draft(depth + 1)
        drafting = [drafting[i] for i in selected]
        spans = [_next_token_span(batch.spans[i]) for i in selected]
        rows = batch.int_tensor(selected)
        hidden = hidden[rows]
        token_ids = token_ids[rows]
    return drafts


def _accepted_rows(
    batch: ForwardBatch, hidden: Tensor, next_ids: list[list[int]]
) -> tuple[list[TokenSpan], Tensor, Tensor]:
    """Returns the accepted rows' token spans, hidden states and next tokens."""
    spans = []
    rows: list[int] = []
    token_ids: list[int] = []
    for span, first_row, ids in zip(batch.spans, batch.first_rows[:-1], next_ids, strict=True):
        spans.append(TokenSpan(span.start, span.start + len(ids), span.pages, span.is_prompt))
        rows += range(first_row, first_row + len(ids))
        token_ids += ids
    return spans, hidden[batch.int_tensor(rows)], batch.int_tensor(token_ids)


def _greedy_on_every_rank(model: Model, batch: ForwardBatch, hidden: Tensor) -> Tensor:
    logits = model.logits(hidden)
    # A rank without logits needs only a buffer for the broadcast.
    token_ids = batch.int_tensor([0] * len(hidden)) if logits is None else greedy_ids(logits)
    return model.parallel.broadcast(token_ids)


def _next_token_span(span: TokenSpan) -> TokenSpan:
    return TokenSpan(span.end, span.end + 1, span.pages, is_prompt=False)
