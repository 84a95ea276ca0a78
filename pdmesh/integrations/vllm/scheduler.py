"""pdmesh's part of vLLM's scheduler: it withholds blocks for handoffs, and reports to the worker.

    RECEIVED  allocated ─▶ withheld ──Resume──▶ runs, and its blocks enter the prefix cache
                              └──aborted, and Release──▶ freed, and never cached
    SENT      runs ─▶ finished ─▶ withheld ──Release──▶ freed

A request without a ticket, from one of vLLM's own clients, is left alone.
"""

import dataclasses
import math
import secrets
import time
from itertools import chain
from typing import Any

from pdmesh.engine.interface import EngineCounters
from pdmesh.engine.request import RequestKind
from pdmesh.integrations.vllm import messages
from pdmesh.integrations.vllm.cache_index import CacheIndex
from pdmesh.integrations.vllm.constrained import Constrained
from pdmesh.integrations.vllm.messages import BlockIds, Command, Report, Ticket
from pdmesh.integrations.vllm.spoiled import SpoiledBlocks
from pdmesh.integrations.vllm.tracked import Tracked
from pdmesh.integrations.vllm.worker_link import WorkerLink
from pdmesh.sampling.masks import mask_wait_s

SECRET_BYTES = 16
REPORT_INTERVAL_S = 1.0


class SchedulerSide:
    def __init__(self, config: Any, kv_cache_config: Any, kv_cache_manager: Any) -> None:
        self._manager = kv_cache_manager
        self._pool = kv_cache_manager.block_pool
        self._secret = secrets.token_bytes(SECRET_BYTES)
        self._num_blocks = self._pool.num_gpu_blocks - 1  # One is the null block.
        context_length = config.model_config.max_model_len
        self.link = WorkerLink(messages.Hello(self._secret, self._num_blocks, context_length))
        # Replicas that share their experts step together, so none of them may sleep.
        self._may_sleep = config.parallel_config.data_parallel_size == 1

        # A group whose layers differ only in their sizes has a spec for each layer.
        specs = [group.kv_cache_spec for group in kv_cache_config.kv_cache_groups]
        specs = [getattr(spec, "first_spec", spec) for spec in specs]
        sizes = {i: spec.block_size for i, spec in enumerate(specs) if hasattr(spec, "head_size")}
        self._window_block_sizes = {
            group: size for group, size in sizes.items() if _has_window(specs[group])
        }
        self._indexed_group = min(sizes, key=self._window_block_sizes.__contains__, default=0)
        block_size = specs[self._indexed_group].block_size
        self._index = CacheIndex(self._pool, math.lcm(block_size, *sizes.values()), block_size)
        self.spoiled = SpoiledBlocks(self._pool)

        self._by_id: dict[str, Tracked] = {}
        self._by_key: dict[str, Tracked] = {}
        self._computing: dict[str, Tracked] = {}
        """The requests whose prompts are under way, by key."""
        self._constrained: dict[str, Constrained] = {}
        """The unfinished requests that have grammars, by key."""
        self._masks: dict[str, bytes] = {}
        self._scheduled_at = 0.0
        self._step_decodes = False
        self._step_computes_prompts = False
        self._just_finished: list[tuple[Tracked, BlockIds]] = []
        self._drafting: list[tuple[Any, int]] = []
        """The requests that verify draft tokens in this step, each with its number of tokens."""
        self._ended_loads: set[str] = set()
        self._ended_holds: set[str] = set()
        self._freeing: dict[str, BlockIds] = {}
        """The blocks of finished requests, until vLLM has freed them."""
        self._events: list[messages.Event] = []
        self._counters = EngineCounters()
        self._last_report = Report()
        self._reported_at = 0.0

    # vLLM's hooks, in the order of a request's life.

    def on_new_request(self, request: Any) -> None:
        self._obey(self.link.take_commands())
        parameters = request.sampling_params
        ticket = Ticket.opened(parameters and parameters.extra_args, self._secret)
        if ticket is None:
            return
        tracked = Tracked(request, ticket)
        self._by_id[request.request_id] = tracked
        self._by_key[ticket.key] = tracked
        if ticket.kind is RequestKind.RECEIVED:
            tracked.limit_cache_hit(self._pool.hash_block_size)
        _, sampling = messages.sampling_of(parameters.extra_args) or (None, None)
        if sampling and sampling.grammar:
            self._constrained[ticket.key] = Constrained(request, ticket)
            if ticket.kind is not RequestKind.RECEIVED:
                self._ask_for_mask(ticket.key)

    def num_tokens_to_load(self, request: Any, num_cached: int) -> int | None:
        """None leaves the request in vLLM's queue, until it has its mask or is aborted."""
        tracked = self._by_id.get(request.request_id)
        if tracked and tracked.is_preempted:
            return None
        if tracked and tracked.kind is RequestKind.RECEIVED:
            return tracked.ticket.num_prompt_tokens - num_cached
        constrained = self._constrained.get(tracked.ticket.key) if tracked else None
        return None if constrained and constrained.mask is None else 0

    def on_allocated(self, request: Any, block_ids: BlockIds, num_to_load: int) -> None:
        self._index.on_taken(chain(*block_ids))
        if num_to_load:
            tracked = self._by_id[request.request_id]
            tracked.is_withheld = True
            self._admit(tracked, tracked.ticket.num_prompt_tokens - num_to_load, block_ids)
            tracked.num_reported = tracked.ticket.num_prompt_tokens

    def on_scheduled(self, step: Any) -> None:
        for new_block_ids in filter(None, step.scheduled_cached_reqs.new_block_ids):
            self._index.on_taken(chain(*new_block_ids))
        for request_id in step.preempted_req_ids or ():
            if tracked := self._by_id.get(request_id):
                self._on_preempted(tracked)
        for request_id, num_tokens in step.num_scheduled_tokens.items():
            if tracked := self._by_id.get(request_id):
                self._on_step_of(tracked, num_tokens)
                self._add_mask(tracked, num_tokens)
        for request_id, draft_tokens in step.scheduled_spec_decode_tokens.items():
            if tracked := self._by_id.get(request_id):
                self._counters.draft_tokens_verified += sum(token >= 0 for token in draft_tokens)
                self._drafting.append((tracked.request, tracked.request.num_tokens))
        if self._events:
            self._report()
        self._obey(self.link.take_commands())
        if self._may_sleep:
            self._obey(self.link.sleep_if_idle(not step.total_num_scheduled_tokens))
        self._scheduled_at = time.monotonic()

    def take_masks(self) -> dict[str, bytes]:
        """Returns the masks for the step that has just been scheduled, by key."""
        masks = self._masks
        self._masks = {}
        return masks

    def take_ended(self) -> tuple[set[str], set[str]]:
        """Returns the ids of the requests whose loads, and of those whose holds, have ended."""
        ended = self._ended_loads, self._ended_holds
        self._ended_loads = set()
        self._ended_holds = set()
        return ended

    def on_finished(self, request: Any, block_ids: BlockIds) -> bool:
        """Returns whether vLLM must hold the blocks."""
        self._freeing[request.request_id] = block_ids
        tracked = self._by_id.pop(request.request_id, None)
        if tracked is None:
            return False
        self._computing.pop(tracked.ticket.key, None)
        self._constrained.pop(tracked.ticket.key, None)
        if request.num_nans_in_logits:
            self._discard(tracked, block_ids)
        else:  # vLLM sets the count of a request's last step only after this hook.
            self._just_finished.append((tracked, block_ids))
        if tracked.is_withheld:  # Its load was cut short, so vLLM holds the blocks unasked.
            self._end_if_unused(tracked)
            return False
        if tracked.is_admitted and not tracked.is_preempted:
            self._note_computed(tracked, block_ids)
        is_sent = tracked.kind is RequestKind.SENT and request.num_output_tokens > 0
        tracked.is_withheld = is_sent and not (tracked.is_released or tracked.is_preempted)
        if not tracked.is_withheld:
            self._drop(tracked)
        return tracked.is_withheld

    def on_step_ended(self) -> None:
        self._record_work()
        for tracked in list(self._computing.values()):
            self._note_computed(tracked, self._manager.get_block_ids(tracked.request.request_id))
        self._discard_non_finite()
        self.spoiled.on_step_ended()
        for request, num_tokens_before in self._drafting:
            num_new_tokens = request.num_tokens - num_tokens_before
            self._counters.draft_tokens_accepted += max(0, num_new_tokens - 1)
        self._drafting.clear()
        for request_id in list(self._freeing):
            if not any(self._manager.get_blocks(request_id).blocks):
                self._index.on_freed(chain(*self._freeing.pop(request_id)))
        asked = [
            constrained
            for key, constrained in self._constrained.items()
            if self._by_key[key].has_run and self._ask_for_mask(key)
        ]
        self._report()
        self._wait_for_masks(asked)

    def _record_work(self) -> None:
        duration_s = time.monotonic() - self._scheduled_at
        self._counters.work.record_step(duration_s, self._step_decodes, self._step_computes_prompts)
        self._step_decodes = False
        self._step_computes_prompts = False

    # A request's progress.

    def _admit(self, tracked: Tracked, num_cached: int, block_ids: BlockIds) -> None:
        tracked.is_admitted = True
        tracked.num_reported = num_cached
        self._counters.prompt_tokens_cached += num_cached
        self._events.append(messages.Admitted(tracked.ticket.key, num_cached, block_ids))

    def _on_step_of(self, tracked: Tracked, num_tokens: int) -> None:
        ticket = tracked.ticket
        start = tracked.request.num_computed_tokens
        self._step_decodes |= start >= ticket.num_prompt_tokens
        self._step_computes_prompts |= start < ticket.num_prompt_tokens
        if tracked.has_run and start >= ticket.num_prompt_tokens:
            return
        end = min(start + num_tokens, ticket.num_prompt_tokens)
        self._counters.prompt_tokens_computed += max(0, end - start)
        if start < end == ticket.num_prompt_tokens:
            self._counters.work.prompts += 1
        block_ids = self._manager.get_block_ids(tracked.request.request_id)
        if not tracked.is_admitted:
            self._admit(tracked, start, block_ids)
        if ticket.kind is RequestKind.RECEIVED:
            self._events.append(messages.Running(ticket.key))
        if ticket.kind is RequestKind.SENT:
            tracked.pin_window(self._pool, block_ids, self._window_block_sizes)
        tracked.has_run = True
        tracked.step_started_ns = time.time_ns()
        self._computing[ticket.key] = tracked

    def _note_computed(self, tracked: Tracked, block_ids: BlockIds) -> None:
        request = tracked.request
        ticket = tracked.ticket
        num_computed = request.num_computed_tokens - request.num_in_flight_tokens
        end = min(num_computed, ticket.num_prompt_tokens)
        if end > tracked.num_reported:
            tracked.num_reported = end
            tables = tracked.with_pinned(block_ids)
            times = tracked.step_started_ns, time.time_ns()
            self._events.append(messages.Computed(ticket.key, end, tables, *times))
        if end == ticket.num_prompt_tokens:
            self._computing.pop(ticket.key, None)
        salt = request.cache_salt or ""
        indexed_blocks = block_ids[self._indexed_group]
        self._index.on_computed(tracked.cache_keys, request.all_token_ids, salt, indexed_blocks)

    def _on_preempted(self, tracked: Tracked) -> None:
        """vLLM would compute the prompt again here, which is right only for a LOCAL request."""
        self._counters.requests_retracted += 1
        self._computing.pop(tracked.ticket.key, None)
        if tracked.kind is not RequestKind.LOCAL:
            tracked.is_preempted = True
            self._events.append(messages.Preempted(tracked.ticket.key))

    def _discard_non_finite(self) -> None:
        """vLLM counts the NaNs in a request's logits if VLLM_COMPUTE_NANS_IN_LOGITS is set."""
        for request_id, tracked in self._by_id.items():
            if tracked.request.num_nans_in_logits:
                self._discard(tracked, self._manager.get_block_ids(request_id))
        for tracked, block_ids in self._just_finished:
            if tracked.request.num_nans_in_logits:
                self._discard(tracked, block_ids)
        self._just_finished.clear()

    def _discard(self, tracked: Tracked, block_ids: BlockIds) -> None:
        self._index.evict(set(chain(*block_ids)))
        self.spoiled.add(set(chain(*block_ids)))
        # The worker must hear of this before it hands off a chunk that has just been computed.
        self._events.insert(0, messages.NonFinite(tracked.ticket.key))

    def _add_mask(self, tracked: Tracked, num_tokens: int) -> None:
        key = tracked.ticket.key
        request = tracked.request
        is_drawing = request.num_computed_tokens + num_tokens >= request.num_tokens
        if not (is_drawing and key in self._constrained):
            return
        if mask := self._constrained[key].take_mask():
            self._masks[key] = mask
        else:  # vLLM didn't hold the request back, so its next token must reach nobody.
            self._events.append(messages.Preempted(key))

    def _ask_for_mask(self, key: str) -> bool:
        if event := self._constrained[key].ask():
            self._events.append(event)
        return event is not None

    def _wait_for_masks(self, asked: list[Constrained]) -> None:
        now = time.monotonic()
        deadline = now + mask_wait_s(now - self._scheduled_at)
        for constrained in asked:
            while constrained.is_worth_a_wait and (left_s := deadline - time.monotonic()) > 0:
                self._obey(self.link.wait_for_command(left_s))

    # The worker's commands.

    def _obey(self, commands: list[Command]) -> None:
        for command in commands:
            match command:
                case messages.Resume(key, token_id) if tracked := self._by_key.get(key):
                    self._resume(tracked, token_id)
                case messages.Mask(key) if constrained := self._constrained.get(key):
                    constrained.on_mask(command)
                    if self._by_key[key].is_withheld:
                        self._end_load(self._by_key[key])
                case messages.Release(key) if tracked := self._by_key.get(key):
                    tracked.is_released = True
                    self._end_if_unused(tracked)
                case messages.Flush():
                    self._index.flush()

    def _resume(self, tracked: Tracked, first_token_id: int) -> None:
        tracked.set_first_token(first_token_id, self._pool.hash_block_size)
        if tracked.ticket.key in self._constrained:
            self._ask_for_mask(tracked.ticket.key)  # Its load ends when the mask arrives.
        else:
            self._end_load(tracked)

    def _end_load(self, tracked: Tracked) -> None:
        tracked.is_withheld = False
        self._ended_loads.add(tracked.request.request_id)
        if tracked.request.is_finished():
            self._drop(tracked)

    def _end_if_unused(self, tracked: Tracked) -> None:
        """Until the request is aborted, vLLM would take the end of its load for a success."""
        if tracked.is_withheld and tracked.is_released and tracked.request.is_finished():
            ended = self._ended_loads if tracked.kind is RequestKind.RECEIVED else self._ended_holds
            ended.add(tracked.request.request_id)
            self._drop(tracked)

    def _drop(self, tracked: Tracked) -> None:
        tracked.unpin(self._pool)
        del self._by_key[tracked.ticket.key]

    def _report(self) -> None:
        changes = self._index.take_changes()
        in_use = self._num_blocks - self._pool.get_num_free_blocks()
        state = Report([], [], in_use, self._index.num_idle, dataclasses.replace(self._counters))
        now = time.monotonic()
        is_due = now - self._reported_at > REPORT_INTERVAL_S
        if self._events or changes or state != self._last_report or is_due:
            self.link.send(dataclasses.replace(state, events=self._events, cache_changes=changes))
            self._events = []
            self._last_report = state
            self._reported_at = now


def _has_window(spec: Any) -> bool:
    return type(spec).__name__ == "SlidingWindowSpec"
