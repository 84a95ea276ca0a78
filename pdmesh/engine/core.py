"""One replica's engine core: it admits requests, and begins and ends their steps.

The core and its scheduler are used only from the event loop. Steps are computed on the ranks'
threads, so requests are admitted, received and streamed while a step runs.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from pdmesh.engine.interface import EngineCounters, Progress, RetractedError
from pdmesh.engine.masks import PendingMasks
from pdmesh.engine.request import RequestKind
from pdmesh.engine.scheduler.choices import choices_to_rest
from pdmesh.engine.scheduler.costs import StepCosts
from pdmesh.engine.scheduler.scheduler import Scheduler
from pdmesh.engine.scheduler.sequence import Sequence, SequenceState
from pdmesh.engine.scheduler.speculation import Speculator
from pdmesh.engine.scheduler.steps import ScheduledSequence, SchedulerOutput, SequenceOutput
from pdmesh.errors import Code, RequestError, non_finite_logits
from pdmesh.kv.spans import PageTable
from pdmesh.sampling.grammars import Constraint
from pdmesh.v1.sampling_pb2 import FinishReason, Token

log = logging.getLogger(__name__)


class RequestHandle:
    """The built-in engine's `AdmittedRequest`."""

    def __init__(self, core: "EngineCore", sequence: Sequence) -> None:
        self._core = core
        self.sequence = sequence
        self.has_pages = asyncio.Event()
        self.updates: asyncio.Queue[Progress | Exception] = asyncio.Queue()
        """The request's prompt chunks and its token limit bound this queue."""
        self.deliver: Callable[[Progress | Exception], None] = self.updates.put_nowait

    @property
    def pages(self) -> PageTable:
        return self.sequence.pages

    @property
    def num_cached(self) -> int:
        return self.sequence.num_cached

    @property
    def from_tokens(self) -> list[int]:
        return self.sequence.from_tokens

    async def progress(self) -> Progress:
        update = await self.updates.get()
        if isinstance(update, Exception):
            raise update
        return update

    def forward(self, on_update: Callable[[Progress | Exception], None]) -> None:
        """Has `on_update` called with all that `progress` would give, which wakes no task."""
        self.deliver = on_update
        while not self.updates.empty():
            on_update(self.updates.get_nowait())

    def add_first_token(self, token_id: int) -> FinishReason.ValueType:
        self.sequence.tokens.append(token_id)
        self._core.ask_for_masks(self.sequence)
        return self.sequence.finish_reason

    def resume(self) -> None:
        self._core.resume(self.sequence)

    async def wait_until_running(self) -> None:
        await self._core.wait_until_running(self.sequence)

    def quarantine(self, pool: int, pages: list[int], read: asyncio.Future[Any]) -> None:
        self._core.quarantine(self.sequence, pool, pages, read)


@dataclass
class EngineCore:
    """`run_step_loop` in loop.py drives it."""

    scheduler: Scheduler
    queue_timeout_s: float
    speculator: Speculator | None = None
    target_itl_s: float = 0.1
    """Paced prompts are sliced so that a step takes no longer than this."""
    overlap_scheduling: bool = False
    """Whether the next step may be queued on the ranks behind the one under way."""
    on_load_change: Callable[[], None] = lambda: None
    while_idle: Callable[[], AbstractContextManager[None]] = nullcontext
    """It surrounds each wait for work, so that the worker's cores can be lent meanwhile."""
    speedup: Callable[[], float] = lambda: 1.0
    """The gain from borrowed cores. They can go at any time, so step costs leave it out."""
    has_work: asyncio.Event = field(default_factory=asyncio.Event)
    counters: EngineCounters = field(default_factory=EngineCounters)
    current_step: SchedulerOutput | None = None
    masks: PendingMasks = field(default_factory=PendingMasks)
    _break_even: float = 0.0
    _costs: StepCosts = field(default_factory=StepCosts)
    _step_ended: asyncio.Event = field(default_factory=asyncio.Event)
    _handles: dict[Sequence, RequestHandle] = field(default_factory=dict)

    @property
    def decoding(self) -> list[Sequence]:
        """The running sequences that are past their prompts."""
        return [
            sequence
            for sequence in self.scheduler.admitted
            if sequence.state is SequenceState.RUNNING and not sequence.prompt_tokens_pending
        ]

    @property
    def spare_share(self) -> float:
        """The share of a step of `target_itl_s` that the decoding sequences leave for prompts."""
        return self._costs.spare_share(len(self.decoding), self.target_itl_s)

    # Requests.

    @asynccontextmanager
    async def admit(
        self, sequence: Sequence, constraint: Constraint | None = None
    ) -> AsyncIterator[RequestHandle]:
        """Waits for pages. Leaving the block, in any way, releases the sequence."""
        first_masks = []
        if constraint and sequence.kind is not RequestKind.RECEIVED:
            # A prompt that waited for its mask in the queue would hold up those behind it.
            first_masks = await constraint.masks(sequence.tokens[sequence.sampling.answer_start :])
        self.scheduler.submit(sequence)
        handle = RequestHandle(self, sequence)
        self._handles[sequence] = handle
        if constraint:
            self.masks.add(sequence, constraint, first_masks)
        try:
            self._admit_waiting()
            try:
                async with asyncio.timeout(self.queue_timeout_s):
                    await handle.has_pages.wait()
            except TimeoutError:
                message = f"no room after {self.queue_timeout_s:g} s in the queue (queue_timeout_s)"
                raise RequestError(Code.OVERLOADED, message) from None
            yield handle
        finally:
            del self._handles[sequence]
            self.masks.remove(sequence)
            self.scheduler.release(sequence)
            self._admit_waiting()

    def resume(self, sequence: Sequence) -> None:
        self.scheduler.resume(sequence)
        self._admit_waiting()

    async def wait_until_running(self, sequence: Sequence) -> None:
        while self.current_step and sequence.state is not SequenceState.RELEASED:
            if self.scheduler.is_in_step(sequence) or sequence.awaits_mask:
                return
            await self._step_ended.wait()

    def quarantine(
        self, sequence: Sequence, pool: int, pages: list[int], read: asyncio.Future[Any]
    ) -> None:
        """Ends the sequence, and withholds `pages` until `read` has really ended."""

        def lift(_: object) -> None:
            self.scheduler.allocators[pool].lift_quarantine(pages)
            self._admit_waiting()

        self.scheduler.quarantine(sequence, pool, pages)
        read.add_done_callback(lift)

    def ask_for_masks(self, sequence: Sequence) -> None:
        """A sequence with a grammar sits out steps until it has the masks for its next one."""
        if sequence not in self.masks or sequence.finish_reason:
            return
        if self.speculator:
            self.speculator.prepare(sequence, self._break_even)
        self.masks.ask(sequence, self.has_work.set, self._handles[sequence].deliver)

    def _admit_waiting(self) -> None:
        for sequence in self.scheduler.admit():
            self.counters.prompt_tokens_cached += sequence.num_cached
            self._handles[sequence].has_pages.set()
        self.has_work.set()
        self.on_load_change()

    # Steps.

    def begin_step(self) -> SchedulerOutput:
        decoding = self.decoding
        if self.speculator:
            self._break_even = self._costs.break_even(len(decoding))
            for sequence in decoding:
                if sequence not in self.masks:  # Otherwise its draft tokens go with its masks.
                    self.speculator.prepare(sequence, self._break_even)
        resting = choices_to_rest(self.scheduler.admitted, self._costs.rows_beside)
        decoding = [sequence for sequence in decoding if sequence not in resting]
        step = self.scheduler.schedule(self._paced_token_budget(decoding), resting)
        self.masks.attach(step)
        for sequence in self.scheduler.retracted:
            self._handles[sequence].deliver(RetractedError())
            self.counters.requests_retracted += 1
        self.scheduler.retracted.clear()
        return step

    def _paced_token_budget(self, decoding: list[Sequence]) -> int | None:
        """Returns how many tokens of paced prompts the next step may have, or None for any number.

        After a handoff, the second token has already waited for the step that was under way. So
        its own step takes none.
        """
        for sequence in decoding:
            is_received = sequence.kind is RequestKind.RECEIVED
            is_second_token = is_received and sequence.num_computed == sequence.num_prompt_tokens
            if is_second_token and not sequence.awaits_mask:
                return 0
        if decoding or any(s.kind is RequestKind.RECEIVED for s in self.scheduler.admitted):
            decode_rows = sum(1 + len(sequence.draft_tokens) for sequence in decoding)
            return self._costs.prompt_budget(decode_rows, self.target_itl_s)
        return None

    def end_step(
        self,
        step: SchedulerOutput,
        outputs: list[SequenceOutput],
        started_ns: int,
        duration_s: float,
    ) -> None:
        ended_ns = time.time_ns()
        self.current_step = None
        self.masks.last_step_s = duration_s
        self._step_ended.set()
        self._step_ended.clear()
        decode_rows = 0
        prompt_tokens = 0
        has_released = False
        for scheduled, output in zip(step.scheduled_sequences, outputs, strict=True):
            sequence = scheduled.sequence
            span = scheduled.span
            if output.is_non_finite:
                self._discard(sequence)
            tokens = self._record_output(scheduled, output)
            if tokens:
                self.ask_for_masks(sequence)
            if span.is_prompt:
                prompt_tokens += span.rows
                self.counters.work.prompts += len(tokens)
            else:
                decode_rows += span.rows
            has_released |= sequence.state is SequenceState.RELEASED
            if handle := self._handles.get(sequence):
                progress = Progress(
                    span.start,
                    scheduled.end,
                    span.is_prompt,
                    span.num_draft_tokens,
                    tokens,
                    sequence.finish_reason,
                    started_ns,
                    ended_ns,
                )
                handle.deliver(progress)
        self.counters.prompt_tokens_computed += prompt_tokens
        self.counters.work.record_step(duration_s, decode_rows > 0, prompt_tokens > 0)
        if step.scheduled_sequences:
            self._costs.record(decode_rows, prompt_tokens, duration_s * self.speedup())
        if prompt_tokens or has_released:  # Nothing else makes room for a waiting request.
            self._admit_waiting()

    def _discard(self, sequence: Sequence) -> None:
        """Fails a sequence whose logits weren't finite. Its KV is likely to be no better."""
        if sequence.state is not SequenceState.RELEASED:
            error = non_finite_logits()
            log.error("%s failed: %s", sequence.request_id, error)
            self._handles[sequence].deliver(error)
        self.scheduler.discard(sequence)

    def _record_output(self, scheduled: ScheduledSequence, output: SequenceOutput) -> list[Token]:
        """Adds a step's output to its sequence, and returns the tokens up to any stop."""
        sequence = scheduled.sequence
        token_ids = [token.id for token in output.tokens]
        tokens = output.tokens[: self.scheduler.finish(scheduled, token_ids)]
        if self.speculator and not scheduled.span.is_prompt:
            self.speculator.learn(sequence, token_ids, output.new_draft_tokens)
            self.counters.draft_tokens_verified += len(scheduled.draft_tokens)
            self.counters.draft_tokens_accepted += len(token_ids) - 1
        sequence.scores += output.scores
        if tokens and sequence.scores:  # The prompt's logprobs travel with the first token.
            tokens[0].prompt.extend(sequence.scores)
            sequence.scores = []
        return tokens
