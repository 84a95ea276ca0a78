"""Decides which sequences are admitted and what each step computes, with no tensors or I/O.

    WAITING ──admit──▶ RUNNING ──last token──▶ RELEASED, or DONE if it is SENT
       └─────admit──▶ RECEIVING ──resume──▶ READY ──admit──▶ RUNNING
    any state ──release, or retraction──▶ RELEASED

A step is `schedule`, then the model, then `finish` for each scheduled sequence.

The fair queue orders both admission and the prompts in a step, so a prompt can be passed between
any two of its chunks.

A decoding sequence gets pages as it grows. When there are none, junior sequences are retracted
(preempted, in vLLM's terms): they give up their pages, and come back as new sequences, ahead of
those that have never run.
"""

import bisect
from collections import Counter
from collections.abc import Container, Iterator, KeysView
from dataclasses import replace
from operator import attrgetter

from pdmesh.engine.fair_queue import FairQueue
from pdmesh.engine.request import RequestKind
from pdmesh.engine.scheduler.chunking import fill_chunk
from pdmesh.engine.scheduler.kv_cache_manager import KvCacheManager
from pdmesh.engine.scheduler.limits import SchedulerLimits
from pdmesh.engine.scheduler.retraction import choose_victim
from pdmesh.engine.scheduler.sequence import Sequence, SequenceState
from pdmesh.engine.scheduler.steps import ScheduledSequence, SchedulerOutput
from pdmesh.errors import Code, RequestError
from pdmesh.kv.geometry import Geometry, GroupKind
from pdmesh.kv.spans import TokenSpan
from pdmesh.kv_transfer.protocol.peer_quota import exceeds_peer_quota
from pdmesh.quota import FairQuota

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
        self._queue = FairQueue[Sequence]()
        """It has the waiting sequences, and the admitted ones with a prompt left to compute."""
        self._waiting_places = FairQuota()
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

    def allow_decoding(self, max_receiving: int, max_draft_tokens: int) -> None:
        """Sets the limits that only a decode worker has. No sequence may be here meanwhile."""
        self.limits = replace(
            self.limits, max_receiving=max_receiving, max_draft_tokens=max_draft_tokens
        )
        self.kv_cache.limits = self.limits

    def submit(self, sequence: Sequence) -> None:
        """Puts a sequence in the queue, or raises RequestError."""
        has_room = self._waiting_places.has_room(sequence.tenant, 1, self.limits.max_waiting)
        if not (has_room or sequence.is_resumed):
            raise RequestError(
                Code.OVERLOADED,
                f"{len(self.waiting)} requests are already waiting (max_queued_requests)",
            )
        needs = zip(self.kv_cache.pages_to_reserve(sequence), self.limits.pool_pages, strict=True)
        if any(needed > total for needed, total in needs):
            raise RequestError(
                Code.OVERLOADED, "the request's attention window is larger than this worker's pool"
            )
        sequence.num_expected_cached = self.kv_cache.count_cached_tokens(sequence)
        bisect.insort(self.waiting, sequence, key=_BY_ARRIVAL)
        self._waiting_places.take(sequence.tenant)
        self._queue.add(sequence)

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
        return self._admit_waiting(num_running) if self.waiting else []

    def _admit_waiting(self, num_running: int) -> list[Sequence]:
        limits = self.limits
        num_places = limits.max_running + limits.extra_slots - len(self.admitted)
        if not num_places:
            return []
        newly_admitted: list[Sequence] = []
        receiving = [s for s in self.admitted if s.state is SequenceState.RECEIVING]
        computing = self._computing()
        tenants_without_handoff: set[str] = set()
        peers_over_quota: set[str] = set()
        tokens_ahead = 0
        for sequence in self._queue.ranked():
            if sequence.state is not SequenceState.WAITING:
                if not sequence.awaits_mask:
                    tokens_ahead += sequence.prompt_tokens_pending
                continue
            is_received = sequence.kind is RequestKind.RECEIVED
            if is_received:
                if sequence.tenant in tenants_without_handoff:
                    continue
                if not self._queue.may_start_handoff(sequence, receiving, limits.max_receiving):
                    tenants_without_handoff.add(sequence.tenant)
                    continue
            elif num_running >= limits.max_running:
                break
            elif tokens_ahead >= limits.chunk_tokens:
                continue  # The next step is full, so this sequence's pages would only lie idle.
            elif self._computing_prefix_of(sequence, computing):
                continue
            elif sequence.peer in peers_over_quota or self._exceeds_peer_quota(sequence):
                peers_over_quota.add(sequence.peer)
                continue
            headroom_pages = sum(map(self._headroom_pages, self.admitted))
            if not self.kv_cache.admit(sequence, headroom_pages):
                break  # Nothing overtakes a sequence that lacks pages, or a large one could starve.
            self._on_admitted(sequence)
            newly_admitted.append(sequence)
            if is_received:
                receiving.append(sequence)
            else:
                computing.append(sequence)
                tokens_ahead += sequence.prompt_tokens_pending
                num_running += 1
            if len(newly_admitted) == num_places:
                break
        if newly_admitted:
            self.waiting = [s for s in self.waiting if s.state is SequenceState.WAITING]
            self.peak_running = max(self.peak_running, num_running)
        return newly_admitted

    def _on_admitted(self, sequence: Sequence) -> None:
        bisect.insort(self.admitted, sequence, key=_BY_ARRIVAL)
        self._waiting_places.give_back(sequence.tenant)
        if sequence.kind is RequestKind.RECEIVED:
            sequence.state = SequenceState.RECEIVING
            self._queue.serve_whole(sequence)
        else:
            sequence.state = SequenceState.RUNNING

    def _computing(self) -> list[Sequence]:
        """Returns the sequences whose prompts the next step could compute."""
        return [s for s in self.admitted if s.prompt_tokens_pending and not s.awaits_mask]

    def _computing_prefix_of(self, waiting: Sequence, computing: list[Sequence]) -> Sequence | None:
        """Returns a sequence whose next chunk the waiting one will find in the prefix cache."""
        if waiting.kind is RequestKind.RECEIVED:
            return None
        for other in computing:
            end = other.num_computed + self.limits.chunk_tokens
            is_missing = end > waiting.num_expected_cached
            if is_missing and self.kv_cache.share_prefix(waiting, other, end):
                return other
        return None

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

    def schedule(
        self, paced_tokens: int | None = None, resting: Container[Sequence] = ()
    ) -> SchedulerOutput:
        """Plans a step: a token for each decoding sequence, and one chunk of prompt tokens.

        Paced prompts get at most `paced_tokens` of that chunk. The `resting` sequences sit it out.
        """
        chunk_tokens = self.limits.chunk_tokens
        paced_tokens = chunk_tokens if paced_tokens is None else paced_tokens
        chunk = fill_chunk(self._ranked_prompts(), chunk_tokens, paced_tokens)
        self._count_turns(chunk)
        ends: dict[Sequence, int] = {}
        for sequence in list(self.admitted):  # A retraction changes the list.
            sits_out = sequence.awaits_mask or sequence in resting
            if sequence.state is not SequenceState.RUNNING or sits_out:
                continue
            start = sequence.num_computed
            is_prompt = start < sequence.num_prompt_tokens
            end = start + chunk.get(sequence, 0) if is_prompt else len(sequence.tokens)
            if end > start and self._allocate_or_retract(sequence, end):
                ends[sequence] = end
        for victim in self.retracted:
            ends.pop(victim, None)
        self._in_step = Counter(ends.keys())
        if not ends:
            return SchedulerOutput([])
        # Draft tokens come last, so that they get only the pages that no sequence needs.
        scheduled = [self._schedule_with_drafts(sequence, end) for sequence, end in ends.items()]
        arrived_pages = sorted(self._arrived_pages)
        self._arrived_pages.clear()
        return SchedulerOutput(scheduled, arrived_pages)

    def _ranked_prompts(self) -> Iterator[Sequence]:
        """Yields the prompts that can be computed now, best first, and some more than once.

        A sequence that waits for another to compute their common prefix lends it its place.
        """
        computing = self._computing()
        if len(computing) <= 1:
            yield from computing
            return
        for sequence in self._queue.ranked():
            if sequence.state is not SequenceState.WAITING:
                if not sequence.awaits_mask:
                    yield sequence
            elif other := self._computing_prefix_of(sequence, computing):
                yield other

    def _count_turns(self, chunk: dict[Sequence, int]) -> None:
        """A slice that only fills the chunk up is no turn, since it may be very small."""
        for place, (sequence, num_tokens) in enumerate(chunk.items()):
            if place == 0 or num_tokens == sequence.prompt_tokens_pending:
                self._queue.on_turn(sequence)

    def _allocate_or_retract(self, sequence: Sequence, end: int) -> bool:
        """Returns False if the sequence must wait for others to end, or was itself retracted."""
        while not self.kv_cache.allocate_pages(sequence, end):
            victim = choose_victim(sequence, self.admitted)
            if victim is None and len(self.admitted) > 1:
                return False
            # A sequence that is alone lacks pages only because some are quarantined.
            # It is retracted itself, and waits for them in the queue.
            victim = victim or sequence
            self.release(victim)
            self.retracted.append(victim)
            if victim is sequence:
                return False
        return True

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
        self._queue.charge(sequence, scheduled.span.rows)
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
        if scheduled.span.is_prompt and scheduled.samples:
            self._queue.discard(sequence)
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
            self._waiting_places.give_back(sequence.tenant)
        else:
            self.admitted.remove(sequence)
        self._queue.discard(sequence)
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
