"""Runs one rank's part of a step: the model, on rank 0 the sampler, and any head."""

from collections.abc import Iterable, Iterator
from itertools import accumulate, islice

import torch
from torch import Tensor

from pdmesh.engine.batch_sampler import Draw, sample_batch, score_batch
from pdmesh.engine.drafter import draft
from pdmesh.engine.grammars import GrammarError, Grammars
from pdmesh.engine.graphs import Graphs
from pdmesh.engine.sampler import sample, score
from pdmesh.engine.steps import Batch, Entry, Outcome
from pdmesh.kv.device import settle, to_device
from pdmesh.kv.geometry import GroupKind
from pdmesh.kv.pool import KvPool
from pdmesh.models.decoder import Decoder
from pdmesh.models.passes import Pass
from pdmesh.v1.sampling_pb2 import Token

PAGES_AT_ONCE = 64
SCORED_ROWS_AT_ONCE = 64


class Runner:
    def __init__(
        self, model: Decoder, pool: KvPool, grammars: Grammars, graphs: Graphs | None = None
    ) -> None:
        self._grammars = grammars
        self._graphs = graphs
        self._in_batches = pool.device.type != "cpu"
        """On a GPU, each look at a row would wait for the device."""
        self._model = model
        self._pool = pool
        self._drawn: dict[int, list[Token]] = {}
        """In the last step, by entry's key."""

    @torch.inference_mode()
    def run(self, batch: Batch) -> list[Outcome]:
        """Only rank 0's outcomes count. On return the step's KV is in the pool."""
        model, entries = self._model, batch.entries
        self._share_latents(batch.arrived_pages)
        step = model.begin(self._pool, [entry.span for entry in entries])
        self._fill_in(step, [entry for entry in entries if not entry.token_ids])
        wanted = [index for index, entry in enumerate(entries) if entry.sampling]
        scored = [index for index, entry in enumerate(entries) if entry.num_scores is not None]
        token_ids = [id_ for entry in entries for id_ in entry.token_ids]
        graphs = None if any(span.is_prompt for span in step.spans) else self._graphs
        if graphs and (replayed := graphs.run(step.spans, token_ids)) is not None:
            hidden, logits = replayed, model.logits(replayed)
        else:
            hidden, logits = model.forward(step, token_ids, wanted, every_row=bool(scored))
        scores: list[list[Token]] = [[] for _ in entries]
        for index in scored:
            scores[index] = self._score(entries[index], hidden[step.first_rows[index] :])
        tokens: list[list[Token]] = [[] for _ in entries]
        errors = [""] * len(entries)
        self._grammars.keep_only({entry.key for entry in entries})
        if logits is not None:
            accepted = self._accept(logits, [entries[index] for index in wanted])
            for index, outcome in zip(wanted, accepted, strict=True):
                tokens[index], errors[index] = outcome
        drafts: list[list[int]] = [[] for _ in entries]
        if model.head or any(entry.span.num_guesses for entry in entries):
            following = self._following(step, entries, tokens)
            step.commit(list(map(len, following)))
            drafts = draft(model, step, batch, hidden, following)
        settle(self._pool.device)
        self._drawn = {entry.key: own for entry, own in zip(entries, tokens, strict=True)}
        return list(map(Outcome, tokens, drafts, scores, errors))

    def _fill_in(self, step: Pass, entries: list[Entry]) -> None:
        """Gives each the token that it drew in the last step, which only the first rank knows."""
        parallel = self._model.parallel
        ids = [0 if parallel.rank else self._drawn[entry.key][0].id for entry in entries]
        if entries and parallel.size > 1:
            ids = parallel.broadcast(step.indices(ids)).tolist()
        for entry, id_ in zip(entries, ids, strict=True):
            entry.token_ids = [id_]

    def _score(self, entry: Entry, hidden: Tensor) -> list[Token]:
        """The prompt tokens that the entry's rows predict. Every rank must take part."""
        targets = entry.token_ids[1:] + ([] if entry.sampling else [entry.next_token])
        scores = []
        for start in range(0, len(targets), SCORED_ROWS_AT_ONCE):
            ids = targets[start : start + SCORED_ROWS_AT_ONCE]
            if (logits := self._model.logits(hidden[start : start + len(ids)])) is None:
                continue
            if self._in_batches:
                where = to_device(torch.tensor(ids), logits.device)
                scores += score_batch(logits, where, [entry.num_scores] * len(ids))
            else:
                pairs = zip(logits, ids, strict=True)
                scores += [score(row, id_, entry.num_scores or 0) for row, id_ in pairs]
        return scores

    def _draws(self, entry: Entry, first_row: int) -> Iterator[Draw]:
        """Each assumes that the guesses before it were right."""
        sampling, history, allowed = entry.sampling, entry.history, None
        assert sampling
        first = entry.span.end - entry.span.num_guesses
        for index, guess in enumerate([*entry.guesses, None]):
            if sampling.grammar:
                answer = history[sampling.answer_start :]
                try:
                    allowed = self._grammars.allowed(entry.key, sampling.grammar, answer)
                except GrammarError:
                    if index:  # After a guess, the next step will meet it again.
                        return
                    raise
            yield Draw(first_row + index, sampling, first + index, history, allowed)
            if guess is None or (allowed is not None and not allowed[guess]):
                return
            history = history and [*history, guess]

    def _accept(self, logits: Tensor, entries: list[Entry]) -> list[tuple[list[Token], str]]:
        """Each entry's tokens, up to the first that isn't its guess, and any grammar's error."""

        def alone(draw: Draw) -> Token:
            allowed = None if draw.allowed is None else torch.from_numpy(draw.allowed)
            return sample(logits[draw.row], draw.sampling, draw.position, draw.history, allowed)

        errors, drawn, planned = [""] * len(entries), [[Token()] for _ in entries], {}
        first_rows = accumulate((entry.span.num_guesses + 1 for entry in entries), initial=0)
        for index, (entry, first_row) in enumerate(zip(entries, first_rows, strict=False)):
            try:
                if self._in_batches:
                    planned[index] = list(self._draws(entry, first_row))
                else:
                    drawn[index] = _standing(map(alone, self._draws(entry, first_row)), entry)
            except GrammarError as error:
                errors[index] = str(error)
        tokens = iter(sample_batch(logits, [draw for own in planned.values() for draw in own]))
        for index, own in planned.items():
            drawn[index] = _standing(list(islice(tokens, len(own))), entries[index])
        return list(zip(drawn, errors, strict=True))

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


def _standing(tokens: Iterable[Token], entry: Entry) -> list[Token]:
    standing = []
    for token, guess in zip(tokens, [*entry.guesses, None], strict=False):
        standing.append(token)
        if token.id != guess:
            break
    return standing
