"""One of vLLM's data-parallel engines, as a `Replica`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import replace
from typing import NoReturn

from pdmesh.config.settings import DecodeSettings, WorkerSettings
from pdmesh.engine.interface import ReplicaStats
from pdmesh.engine.request import EngineRequest
from pdmesh.errors import Code, RequestError
from pdmesh.integrations.vllm import messages
from pdmesh.integrations.vllm.admission import Admission
from pdmesh.integrations.vllm.cache import CacheDescription
from pdmesh.integrations.vllm.client import ReplicaClient
from pdmesh.integrations.vllm.processes import ReplicaProcesses
from pdmesh.integrations.vllm.request import VllmRequest
from pdmesh.kv.keys import count_known
from pdmesh.kv_transfer.replica import TransferReplica
from pdmesh.runtime.hashing import hash_prompt
from pdmesh.runtime.watchdog import watch_steps
from pdmesh.sampling.grammars import Constraint, Grammars, Masks
from pdmesh.tasks import together
from pdmesh.v1.worker_pb2 import PoolUse, RequestStatus


class VllmReplica:
    """`Replica` in engine/interface.py says what each method means."""

    def __init__(
        self,
        transfer: TransferReplica,
        processes: ReplicaProcesses,
        client: ReplicaClient,
        admission: Admission,
        grammars: Grammars,
        queue_timeout_s: float,
        on_load_change: Callable[[], None],
    ) -> None:
        self.transfer = transfer
        self.cache_keys: set[bytes] = set()
        self._processes = processes
        self._cache: CacheDescription = processes.descriptions[0].cache
        self._client = client
        self._admission = admission
        self._grammars = grammars
        self._constraints: dict[str, Constraint] = {}
        """The constraint of each request that has a grammar, by its key."""
        self._queue_timeout_s = queue_timeout_s
        self._on_load_change = on_load_change
        self._on_cache_event: Callable[[bytes, bool], None] = lambda key, is_added: None
        self._requests: dict[str, VllmRequest] = {}
        self._quarantined: dict[str, int] = {}
        """The number of blocks that each abandoned request withholds, by its key."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._report = messages.Report()
        self._peak_running = 0

    async def run(self, watchdog_timeout_s: float) -> None:
        """Follows the scheduler. It ends only with an error.

        While vLLM has any of the worker's requests, a report follows a step at least every second.
        """
        await together(
            self._follow_reports(),
            watch_steps(lambda: self._report if self._tasks else None, watchdog_timeout_s),
        )

    # Requests.

    @contextlib.asynccontextmanager
    async def admit(self, request: EngineRequest) -> AsyncIterator[VllmRequest]:
        def on_resume(resumed: VllmRequest, first_token_id: int) -> None:
            self._processes.send(messages.Resume(resumed.key, first_token_id))
            self._admission.on_received(place)

        num_cached = await self.count_cached_tokens(request)
        admitted = VllmRequest(request, self._cache, on_resume)
        async with contextlib.AsyncExitStack() as stack:
            if grammar := request.sampling.grammar:
                constraint = stack.enter_context(self._grammars.constrain(grammar))
                self._constraints[admitted.key] = constraint
                stack.callback(self._constraints.pop, admitted.key)
            place = stack.enter_context(self._admission.queued(admitted, num_cached))
            self._requests[admitted.key] = admitted
            stack.callback(self._release, admitted)
            self._on_load_change()
            try:
                async with asyncio.timeout(self._queue_timeout_s):
                    await place.has_turn.wait()
                    stack.callback(self._submit(admitted).cancel)
                    await admitted.wait_for_pages()
            except TimeoutError:
                waited = f"no room after {self._queue_timeout_s:g} s in the queue"
                raise RequestError(Code.OVERLOADED, f"{waited} (queue_timeout_s)") from None
            yield admitted

    def _submit(self, admitted: VllmRequest) -> asyncio.Task[None]:
        self._processes.send(messages.Wake())
        task = asyncio.create_task(self._client.generate(admitted))
        self._tasks.add(task)  # It may outlive its request, to abort it.
        task.add_done_callback(self._tasks.discard)
        return task

    def _release(self, admitted: VllmRequest) -> None:
        key = admitted.key
        del self._requests[key]

        def let_go(_: object = None) -> None:
            self._quarantined.pop(key, None)
            self._processes.send(messages.Release(key))
            self._on_load_change()

        if admitted.stuck_read is None:
            let_go()
        else:
            self._quarantined[key] = admitted.num_loading_blocks
            admitted.stuck_read.add_done_callback(let_go)
            self._on_load_change()

    async def prepare_grammar(self, grammar: str) -> None:
        await self._grammars.prepare(grammar)

    def _compute_mask(self, admitted: VllmRequest, need: messages.NeedsMask) -> None:
        constraint = self._constraints[need.key]

        def send(masks: Masks) -> None:
            mask = messages.Mask(need.key, need.position, masks[0], constraint.is_quick)
            self._processes.send(mask)

        request = admitted.request
        answer = request.token_ids[request.sampling.answer_start :] + need.new_tokens
        constraint.ask(answer, (), send, admitted.fail)

    async def _follow_reports(self) -> NoReturn:
        while True:
            self._report = await self._processes.next_report()
            for event in self._report.events:
                if admitted := self._requests.get(event.key):
                    admitted.on_event(event)
                    if isinstance(event, messages.NeedsMask):
                        self._compute_mask(admitted, event)
                elif event.key not in self._quarantined:
                    # The first release may have reached the scheduler before the request did.
                    self._processes.send(messages.Release(event.key))
            for key, is_added in self._report.cache_changes:
                self._change_cache(key, is_added)
            if self._report.events:
                self._admission.let_pass()
                self._peak_running = max(self._peak_running, len(self._in_state("running", "done")))
            self._on_load_change()

    async def take_role(self, settings: WorkerSettings) -> None:
        """The connector serves either role, and vLLM keeps the flags that it started with."""
        if isinstance(settings, DecodeSettings):
            admission = self._admission
            admission.limits = replace(
                admission.limits, max_receiving=settings.max_pending_handoffs
            )

    # Its load.

    def _in_state(self, *states: str) -> Sequence[VllmRequest]:
        return [admitted for admitted in self._requests.values() if admitted.state in states]

    @property
    def num_requests(self) -> int:
        return len(self._requests)

    @property
    def is_decoding(self) -> bool:
        return any(not admitted.prompt_tokens_pending for admitted in self._in_state("running"))

    @property
    def prompt_tokens_pending(self) -> int:
        return sum(admitted.prompt_tokens_pending for admitted in self._requests.values())

    @property
    def prompt_tokens_accepted(self) -> int:
        return sum(
            admitted.num_prompt_tokens - admitted.num_cached
            for admitted in self._requests.values()
            if admitted.prompt_tokens_pending
        )

    @property
    def spare_share(self) -> float:
        """vLLM's slices have a fixed size, so it spares no time while any answer streams."""
        return 0.0 if self.is_decoding else 1.0

    def stats(self) -> ReplicaStats:
        """All of vLLM's KV cache groups draw on one pool of blocks."""
        report = self._report
        quarantined = sum(self._quarantined.values())
        pool = PoolUse(
            name="kv",
            total=self._processes.hello.num_blocks,
            in_use=max(0, report.blocks_in_use - quarantined),
            cached=report.blocks_cached,
            quarantined=quarantined,
        )
        num_waiting = len(self._in_state("waiting"))
        decoding = [each for each in self._in_state("running") if not each.prompt_tokens_pending]
        blocks = min(sum(each.num_blocks for each in decoding), pool.in_use)
        occupancy = max(len(decoding) / self._admission.limits.max_running, blocks / pool.total)
        return ReplicaStats(num_waiting, self._peak_running, [pool], report.counters, occupancy)

    def list_requests(self) -> Iterator[RequestStatus]:
        def order(admitted: VllmRequest) -> tuple[bool, int]:
            return admitted.state == "waiting", admitted.request.arrival

        for admitted in sorted(self._requests.values(), key=order):
            request = admitted.request
            prompt_tokens = request.sampling.answer_start or admitted.num_prompt_tokens
            yield RequestStatus(
                request_id=request.request_id,
                replica=self.transfer.index,
                state=admitted.state,
                prompt_tokens=prompt_tokens,
                computed_tokens=admitted.num_computed,
                answer_tokens=admitted.num_prompt_tokens + admitted.num_new_tokens - prompt_tokens,
                pages=admitted.num_blocks,
            )

    # Its prefix cache.

    async def count_cached_tokens(self, request: EngineRequest) -> int:
        page_size = self._cache.geometry.page_size
        keys = await hash_prompt(request.token_ids[:-1], page_size, request.cache_salt)
        return count_known(keys, self.cache_keys) * page_size

    def watch_cache(self, on_event: Callable[[bytes, bool], None]) -> None:
        self._on_cache_event = on_event

    def flush_cache(self) -> int:
        """An idle scheduler obeys only when its next request arrives, before it looks that up."""
        self._processes.send(messages.Flush())
        for key in list(self.cache_keys):
            self._change_cache(key, False)
        num_freed = self._report.blocks_cached
        self._report.blocks_cached = 0
        return num_freed

    def _change_cache(self, key: bytes, is_added: bool) -> None:
        if is_added == (key in self.cache_keys):
            return
        if is_added:
            self.cache_keys.add(key)
        else:
            self.cache_keys.remove(key)
        self._on_cache_event(key, is_added)
