"""Runs one rank's part of a step: the model, on rank 0 the sampler, and any head."""

import torch
from torch import Tensor

from pdmesh.engine.drafter import draft
from pdmesh.engine.grammars import GrammarError, Grammars
from pdmesh.engine.sampler import sample, score
from pdmesh.engine.steps import Batch, Entry, Outcome
from pdmesh.kv.geometry import GroupKind
from pdmesh.kv.pool import KvPool
from pdmesh.models.decoder import Decoder
from pdmesh.models.passes import Pass
from pdmesh.v1.sampling_pb2 import Token

PAGES_AT_ONCE = 64
SCORED_ROWS_AT_ONCE = 64


class Runner:
    def __init__(self, model: Decoder, pool: KvPool, grammars: Grammars) -> None:
        self._grammars = grammars
        self._model = model
        self._pool = pool

    @torch.inference_mode()
    def run(self, batch: Batch) -> list[Outcome]:
        """Only rank 0's outcomes count. On return the step's KV is in the pool."""
        model, entries = self._model, batch.entries
        self._share_latents(batch.arrived_pages)
        step = model.begin(self._pool, [entry.span for entry in entries])
        wanted = [index for index, entry in enumerate(entries) if entry.sampling]
        scored = [index for index, entry in enumerate(entries) if entry.num_scores is not None]
        token_ids = [id_ for entry in entries for id_ in entry.token_ids]
        hidden, logits = model.forward(step, token_ids, wanted, every_row=bool(scored))
        scores: list[list[Token]] = [[] for _ in entries]
        for index in scored:
            scores[index] = self._score(entries[index], hidden[step.first_rows[index] :])
        tokens: list[list[Token]] = [[] for _ in entries]
        errors = [""] * len(entries)
        self._grammars.keep_only({entry.key for entry in entries})
        if logits is not None:
            by_entry = logits.split_with_sizes([entries[i].span.num_guesses + 1 for i in wanted])
            for index, rows in zip(wanted, by_entry, strict=True):
                tokens[index], errors[index] = self._accept(entries[index], rows)
        drafts: list[list[int]] = [[] for _ in entries]
        if model.head or any(entry.span.num_guesses for entry in entries):
            following = self._following(step, entries, tokens)
            step.commit(list(map(len, following)))
            drafts = draft(model, step, batch, hidden, following)
        self._pool.settle()
        return list(map(Outcome, tokens, drafts, scores, errors))

    def _score(self, entry: Entry, hidden: Tensor) -> list[Token]:
        """The prompt tokens that the entry's rows predict. Every rank must take part."""
        targets = entry.token_ids[1:] + ([] if entry.sampling else [entry.next_token])
        scores = []
        for start in range(0, len(targets), SCORED_ROWS_AT_ONCE):
            ids = targets[start : start + SCORED_ROWS_AT_ONCE]
            if (logits := self._model.logits(hidden[start : start + len(ids)])) is not None:
                pairs = zip(logits, ids, strict=True)
                scores += [score(row, id_, entry.num_scores or 0) for row, id_ in pairs]
        return scores

    def _accept(self, entry: Entry, logits: Tensor) -> tuple[list[Token], str]:
        """Draws at each row in turn, while the draw is the guess that the next row assumed."""
        sampling, history, allowed = entry.sampling, entry.history, None
        assert sampling
        tokens, first = list[Token](), entry.span.end - entry.span.num_guesses
        guesses = [*entry.token_ids[first - entry.span.start :], None]
        for index, guess in enumerate(guesses):
            if sampling.grammar:
                answer = history[sampling.answer_start :]
                try:
                    mask = self._grammars.allowed(entry.key, sampling.grammar, answer)
                except GrammarError as error:  # After a guess, the next step will meet it again.
                    return (tokens, "") if tokens else ([Token()], str(error))
                allowed = torch.from_numpy(mask)
            tokens.append(sample(logits[index], sampling, first + index, history, allowed))
            if tokens[-1].id != guess:
                break
            history = history and [*history, tokens[-1].id]
        return tokens, ""

    def _share_latents(self, pages: list[int]) -> None:
        """A handoff brings a latent to the first rank alone."""
        geometry, parallel = self._pool.geometry, self._model.parallel
        if pages and parallel.size > 1:
            for group, region in zip(geometry.groups, self._pool.regions, strict=True):
                if group.kind is GroupKind.LATENT:
                    by_page = region.view(-1, geometry.page_bytes(group))
                    for some in torch.split(
                        torch.tensor(pages, device=region.device), PAGES_AT_ONCE
                    ):
                        shared = parallel.broadcast(by_page[some])
                        if parallel.rank:
                            by_page[some] = shared

    def _following(
        self, step: Pass, entries: list[Entry], tokens: list[list[Token]]
    ) -> list[list[int]]:
        """For each entry, the token after each of its rows that stands. Every rank learns them."""
        drawn = [[token.id for token in own] for own in tokens]
        if entries and self._model.parallel.size > 1:
            width = 1 + max(entry.span.num_guesses for entry in entries)
            padded = step.indices([id_ for ids in drawn for id_ in (ids + [-1] * width)[:width]])
            shared = self._model.parallel.broadcast(padded).view(-1, width).tolist()
            drawn = [[id_ for id_ in ids if id_ >= 0] for ids in shared]
        return [
            entry.token_ids[1 : entry.span.rows - entry.span.num_guesses]
            + (ids or [entry.next_token])
            for entry, ids in zip(entries, drawn, strict=True)
        ]
