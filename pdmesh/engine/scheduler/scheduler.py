"""Decides which sequences are admitted and what each step computes, with no tensors or I/O.

    WAITING ──admit──▶ RUNNING ──last token──▶ RELEASED, or DONE if it is SENT
       └─────admit──▶ RECEIVING ──resume──▶ READY ──admit──▶ RUNNING
    any state ──release, or retraction──▶ RELEASED

A step is `schedule`, then the model, then `finish` for each scheduled sequence.

A decoding sequence gets pages as it grows. When there are none, younger sequences are retracted
(preempted, in vLLM's terms): they give up their pages, and come back as new sequences in their old
place in the queue. So the oldest sequence always makes progress.
"""

import bisect
from collections import Counter
from collections.abc import KeysView
from operator import attrgetter

from pdmesh.engine.request import RequestKind
from pdmesh.engine.scheduler.kv_cache_manager import KvCacheManager
from pdmesh.engine.scheduler.limits import SchedulerLimits
from pdmesh.engine.scheduler.sequence import Sequence, SequenceState
from pdmesh.engine.scheduler.steps import ScheduledSequence, SchedulerOutput
from pdmesh.errors import Code, RequestError
from pdmesh.kv.geometry import Geometry, GroupKind
from pdmesh.kv.spans import TokenSpan
from pdmesh.kv_transfer.protocol.peer_quota import exceeds_peer_quota

HEADROOM_TOKENS = 512
HEADROOM_SHARE = 0.5
"""Admission leaves room for this share of each admitted sequence's next HEADROOM_TOKENS."""

_BY_ARRIVAL = attrgetter("arrival")


class Scheduler:
    def __init__(self, geometry: Geometry, limits: SchedulerLimits) -> None:
        self.geometry = geometry
        self.limits = limits
        self.kv_cache = KvCacheManager(geometry, limits)
        self.allocators = self.kv_cache.allocators
        self.waiting: list[Sequence] = []
        """The sequences that have no pages yet, oldest first."""
        self.admitted: list[Sequence] = []
        """The sequences that have pages, oldest first."""
        self.retracted: list[Sequence] = []
        """The sequences that `schedule` has retracted. The caller empties this list."""
        self.peak_running = 0
        self._in_step: Counter[Sequence] = Counter()
        """For each sequence, the number of its steps that are running or queued on the ranks."""
        self._arrived_pages: set[int] = set()

    @property
    def prompt_tokens_pending(self) -> int:
        return sum(sequence.prompt_tokens_pending for sequence in self.admitted + self.waiting)

    @property
    def sequences_in_step(self) -> KeysView[Sequence]:
        """The sequences in a running or queued step. They keep their pages, even if released."""
        return self._in_step.keys()

    def is_in_step(self, sequence: Sequence) -> bool:
        return sequence in self._in_step

    def submit(self, sequence: Sequence) -> None:
        """Puts a sequence in the queue, or raises RequestError."""
        if len(self.waiting) >= self.limits.max_waiting and not sequence.is_resumed:
            raise RequestError(
                Code.OVERLOADED,
                f"{len(self.waiting)} requests are already waiting (max_queued_requests)",
            )
        needs = zip(self.kv_cache.pages_to_reserve(sequence), self.limits.pool_pages, strict=True)
        if any(needed > total for needed, total in needs):
            raise RequestError(
                Code.OVERLOADED, "the request's attention window is larger than this worker's pool"
            )
        bisect.insort(self.waiting, sequence, key=_BY_ARRIVAL)

    def admit(self) -> list[Sequence]:
        """Starts READY sequences, then gives pages to waiting ones, which it returns."""
        num_in_state = Counter(sequence.state for sequence in self.admitted)
        num_running = num_in_state[SequenceState.RUNNING] + num_in_state[SequenceState.DONE]
        for sequence in self.admitted:
            if sequence.state is SequenceState.READY and num_running < self.limits.max_running:
                self.kv_cache.reserve_checkpoint_slots(sequence)
                sequence.state = SequenceState.RUNNING
                num_running += 1
        self.peak_running = max(self.peak_running, num_running)
        if not self.waiting:
            return []
        return self._admit_waiting(num_running, num_in_state[SequenceState.RECEIVING])

    def _admit_waiting(self, num_running: int, num_receiving: int) -> list[Sequence]:
        limits = self.limits
        newly_admitted = []
        peers_over_quota: set[str] = set()
        backlog_tokens = sum(sequence.prompt_tokens_pending for sequence in self.admitted)
        for sequence in self.waiting:
            if len(self.admitted) >= limits.max_running + limits.extra_slots:
                break
            is_received = sequence.kind is RequestKind.RECEIVED
            if is_received:
                if num_receiving >= limits.max_receiving:
                    continue
            elif num_running >= limits.max_running:
                break
            elif backlog_tokens >= limits.chunk_tokens:
                continue  # The next step is full, so this sequence's pages would only lie idle.
            elif sequence.peer in peers_over_quota or self._exceeds_peer_quota(sequence):
                peers_over_quota.add(sequence.peer)
                continue
            headroom_pages = sum(map(self._headroom_pages, self.admitted))
            if not self.kv_cache.admit(sequence, headroom_pages):
                break  # Nothing overtakes a sequence that lacks pages, or a large one could starve.
            if is_received:
                sequence.state = SequenceState.RECEIVING
                num_receiving += 1
            else:
                sequence.state = SequenceState.RUNNING
                num_running += 1
            backlog_tokens += sequence.prompt_tokens_pending
            bisect.insort(self.admitted, sequence, key=_BY_ARRIVAL)
            newly_admitted.append(sequence)
        if newly_admitted:
            self.waiting = [s for s in self.waiting if s.state is SequenceState.WAITING]
            self.peak_running = max(self.peak_running, num_running)
        return newly_admitted

    def _headroom_pages(self, sequence: Sequence) -> int:
        num_tokens = min(HEADROOM_TOKENS, sequence.max_cached_tokens - len(sequence.tokens))
        return self.geometry.pages_for(int(max(0, num_tokens) * HEADROOM_SHARE))

    def _exceeds_peer_quota(self, sequence: Sequence) -> bool:
        if not sequence.peer:
            return False
        held = [self._first_pool_pages(s) for s in self.admitted if s.peer == sequence.peer]
        wanted = self._first_pool_pages(sequence)
        return exceeds_peer_quota(held, wanted, self.limits.pool_pages[0], self.limits.max_running)

    def _first_pool_pages(self, sequence: Sequence) -> int:
        """The first pool holds the whole prompt, unless all of the model's layers have windows."""
        num_reserved = self.kv_cache.pages_to_reserve(sequence)[0]
        return num_reserved or self.geometry.pages_for(sequence.num_prompt_tokens)

    def resume(self, sequence: Sequence) -> None:
        """Marks a RECEIVING sequence as READY, once it has its prompt's KV and its first token."""
        sequence.num_computed = sequence.num_prompt_tokens
        sequence.state = SequenceState.READY
        if self.geometry.groups[0].kind is GroupKind.LATENT:
            first_page = sequence.from_tokens[0] // self.geometry.page_size
            self._arrived_pages.update(sequence.pages[0][first_page:])
        self.kv_cache.advance(sequence)

    def schedule(self, paced_tokens: int | None = None) -> SchedulerOutput:
        """Plans a step: a token for each decoding sequence, and one chunk of prompt tokens.

        Paced prompts get at most `paced_tokens` of that chunk.
        """
        ends: dict[Sequence, int] = {}
        token_budget = self.limits.chunk_tokens
        paced_budget = token_budget if paced_tokens is None else paced_tokens
        for sequence in list(self.admitted):  # A retraction changes the list.
            if sequence.state is not SequenceState.RUNNING or sequence.awaits_mask:
                continue
            start = sequence.num_computed
            end = len(sequence.tokens)
            if start < sequence.num_prompt_tokens:
                end = min(end, start + token_budget)
                if sequence.is_paced:
                    end = min(end, start + paced_budget)
                    paced_budget -= end - start
                token_budget -= end - start
            if end > start and self._allocate_or_retract(sequence, end):
                ends[sequence] = end
        self._in_step = Counter(ends.keys())
        if not ends:
            return SchedulerOutput([])
        # Draft tokens come last, so that they get only the pages that no sequence needs.
        scheduled = [self._schedule_with_drafts(sequence, end) for sequence, end in ends.items()]
        arrived_pages = sorted(self._arrived_pages)
        self._arrived_pages.clear()
        return SchedulerOutput(scheduled, arrived_pages)

    def _allocate_or_retract(self, sequence: Sequence, end: int) -> bool:
        """Returns False if the sequence must wait for others to end, or was itself retracted."""
        while not self.kv_cache.allocate_pages(sequence, end):
            candidates = self._retractable_for(sequence)
            if not candidates and len(self.admitted) > 1:
                return False
            # A sequence that is alone lacks pages only because some are quarantined.
            # It is retracted itself, and waits for them in the queue.
            victim = max(candidates, key=_BY_ARRIVAL, default=sequence)
            self.release(victim)
            self.retracted.append(victim)
            if victim is sequence:
                return False
        return True

    def _retractable_for(self, sequence: Sequence) -> list[Sequence]:
        """Returns the READY sequences, and the younger running ones that no peer is reading."""
        candidates = [other for other in self.admitted if other.state is SequenceState.READY]
        for younger in self.admitted[self.admitted.index(sequence) + 1 :]:
            if younger.state is SequenceState.RUNNING and younger.kind is not RequestKind.SENT:
                candidates.append(younger)
        return candidates

    def _schedule_with_drafts(self, sequence: Sequence, end: int) -> ScheduledSequence:
        """Adds as much speculation as there are pages for. No sequence is retracted for it."""
        draft_tokens: list[int] = []
        num_to_draft = 0
        if end == len(sequence.tokens) and (sequence.draft_tokens or sequence.num_to_draft):
            tokens_left = sequence.max_cached_tokens - end
            draft_tokens = sequence.draft_tokens[:tokens_left]
            if not self.kv_cache.allocate_pages(sequence, end + len(draft_tokens)):
                room_in_last_page = -end % self.geometry.page_size
                draft_tokens = draft_tokens[:room_in_last_page]
            num_to_draft = min(sequence.num_to_draft, tokens_left - len(draft_tokens))
            # The first new draft token writes no KV beyond that of the tokens being verified.
            drafting_end = end + len(draft_tokens) + num_to_draft - 1
            if num_to_draft and not self.kv_cache.allocate_pages(sequence, drafting_end):
                num_to_draft = 1
        span = self.kv_cache.begin_step(sequence, end, len(draft_tokens))
        return ScheduledSequence(sequence, span, draft_tokens, num_to_draft)

    def schedule_overlapped(self, step: SchedulerOutput) -> list[ScheduledSequence] | None:
        """Plans the step after the running `step`. Returns None if that depends on its tokens.

        An overlapped step computes the next token of the same sequences. So a new sequence or a
        lack of pages waits for an ordinary step, and a sequence that stops wastes one row.
        """
        for sequence in self.admitted:
            can_step = sequence.state is SequenceState.RUNNING and not sequence.awaits_mask
            if can_step and sequence not in self._in_step:
                return None
        overlapped = []
        for scheduled in step.scheduled_sequences:
            sequence = scheduled.sequence
            needs_history = sequence.sampling.needs_history
            if scheduled.span.is_prompt or scheduled.draft_tokens or needs_history:
                return None
            start = scheduled.end
            end = start + 1
            if sequence.state is not SequenceState.RUNNING or end > sequence.max_cached_tokens:
                continue
            if self.kv_cache.is_near_checkpoint(start):
                return None
            if not self.kv_cache.allocate_pages(sequence, end):
                return None
            span = TokenSpan(start, end, sequence.pages, is_prompt=False)
            overlapped.append(ScheduledSequence(sequence, span))
        return overlapped

    def queue_overlapped(self, overlapped: list[ScheduledSequence]) -> SchedulerOutput:
        """Commits to what `schedule_overlapped` has planned."""
        self._in_step.update(scheduled.sequence for scheduled in overlapped)
        return SchedulerOutput(overlapped)

    def finish(self, scheduled: ScheduledSequence, token_ids: list[int]) -> int:
        """Records a sequence's part of a step that has ended. Returns how many tokens it keeps."""
        sequence = scheduled.sequence
        num_queued_steps = self._in_step.pop(sequence) - 1
        if num_queued_steps:
            self._in_step[sequence] = num_queued_steps
        if sequence.state is SequenceState.RELEASED:
            if not num_queued_steps:
                self.kv_cache.free(sequence)
            return 0
        num_kept = 0
        while num_kept < len(token_ids) and not sequence.finish_reason:
            sequence.tokens.append(token_ids[num_kept])
            num_kept += 1
        # All the kept tokens but the last are accepted draft tokens, whose KV is computed.
        sequence.num_computed = scheduled.end + max(0, num_kept - 1)
        self.kv_cache.advance(sequence)
        if sequence.finish_reason:
            sequence.state = SequenceState.DONE
            if sequence.kind is not RequestKind.SENT:
                self.release(sequence)
        return num_kept

    def release(self, sequence: Sequence) -> None:
        """Ends a sequence. Pages that a step is writing to are freed when the step ends."""
        if sequence.state is SequenceState.RELEASED:
            return
        if sequence.state is SequenceState.WAITING:
            self.waiting.remove(sequence)
        else:
            self.admitted.remove(sequence)
        sequence.state = SequenceState.RELEASED
        if sequence.pages and sequence not in self._in_step:
            self.kv_cache.free(sequence)

    def discard(self, sequence: Sequence) -> None:
        """Ends a sequence whose KV can't be trusted, and takes its pages out of the cache."""
        self.kv_cache.uncache(sequence)
        self.release(sequence)

    def quarantine(self, sequence: Sequence, pool: int, pages: list[int]) -> None:
        """Ends a RECEIVING sequence, and withholds those of its pages that a read may reach."""
        self.kv_cache.quarantine(sequence, pool, pages)
        self.release(sequence)
