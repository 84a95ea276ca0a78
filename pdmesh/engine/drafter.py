"""Runs a checkpoint's multi-token-prediction head after a step.

Its cache entry at a position is made from the hidden state there and the next token. That cache
is a group like any other, so it is handed over, cached and retracted with the rest.
"""

from torch import Tensor

from pdmesh.engine.sampler import likeliest
from pdmesh.engine.steps import Batch
from pdmesh.kv.spans import Span
from pdmesh.models.decoder import Decoder
from pdmesh.models.passes import Pass


def draft(
    model: Decoder, step: Pass, batch: Batch, hidden: Tensor, following: list[list[int]]
) -> list[list[int]]:
    """Fills the head's cache for the rows that stand, and returns each entry's guesses."""
    head, entries = model.head, batch.entries
    drafts: list[list[int]] = [[] for _ in entries]
    if head is None:
        return drafts
    pairs = list(zip(step.spans, following, strict=True))
    spans = [
        Span(span.start, span.start + len(ids), span.pages, span.is_prompt) for span, ids in pairs
    ]
    rows = [step.first_rows[i] + row for i, span in enumerate(spans) for row in range(span.rows)]
    hidden, ids = (
        hidden[step.indices(rows)],
        step.indices([id_ for own in following for id_ in own]),
    )
    members = list(range(len(entries)))
    for depth in range(max(1, batch.draft_steps)):
        step = model.begin(step.pool, spans)
        carried = head.fill(model.embed(ids), hidden, step)
        if not batch.draft_steps:
            break
        places = [place for place, i in enumerate(members) if entries[i].num_drafts > depth]
        step, last_rows = step.ends(places)
        hidden = head.finish([part[last_rows] for part in carried], step)
        logits = model.logits(hidden)
        ids = model.parallel.broadcast(
            step.indices(places) if logits is None else likeliest(logits)
        )
        members = [members[place] for place in places]
        for index, id_ in zip(members, ids.tolist(), strict=True):
            drafts[index].append(id_)
        places = [place for place, i in enumerate(members) if entries[i].num_drafts > depth + 1]
        members, ends = [members[p] for p in places], [step.spans[p] for p in places]
        spans = [Span(span.end, span.end + 1, span.pages, is_prompt=False) for span in ends]
        hidden, ids = hidden[step.indices(places)], ids[step.indices(places)]
    return drafts
