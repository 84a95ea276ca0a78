"""One simulated answer. It takes the path of the gateway's failover and of decode's generation."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

from pdmesh.config.settings import DecodeSettings, GatewaySettings
from pdmesh.engine.core import RequestHandle
from pdmesh.engine.interface import AdmittedRequest, Progress, RetractedError
from pdmesh.engine.request import EngineRequest, RequestKind, next_arrival
from pdmesh.errors import Code, RequestError, invalid
from pdmesh.gateway.routing.decision import RequestHistory, RoutingDecision
from pdmesh.gateway.routing.prefix_index import TokenizedPrompt
from pdmesh.gateway.routing.router import Router
from pdmesh.gateway.streaming.failover import FIRST_PAUSE_S, LONGEST_PAUSE_S, MAX_FULL_WORKERS
from pdmesh.runtime.backoff import Backoff
from pdmesh.sampling.params import SamplingParams
from pdmesh.services.decode.local_prefill import is_faster_here
from pdmesh.simulator.costs import RequestCosts
from pdmesh.simulator.handoff import Handoffs
from pdmesh.simulator.worker import SimulatedWorker
from pdmesh.v1.decode_pb2 import LOCAL_PREFILL_AUTO


@dataclass(frozen=True)
class StreamContext:
    """What all the streams of a mesh have in common."""

    settings: GatewaySettings
    costs: RequestCosts
    router: Router
    workers: Mapping[str, SimulatedWorker]
    """The workers, by incarnation."""
    handoffs: Handoffs


class SimulatedStream:
    def __init__(
        self,
        context: StreamContext,
        request_id: str,
        prompt: list[int],
        max_tokens: int,
        arrivals: list[float],
    ) -> None:
        """The time of each token is added to `arrivals`."""
        self._context = context
        self._request_id = request_id
        self._token_ids = prompt
        self._prompt = TokenizedPrompt(prompt)
        self._max_tokens = max_tokens
        self._arrivals = arrivals
        self._clock = asyncio.get_running_loop().time
        self._sampling = SamplingParams(answer_start=len(prompt))
        self._history = RequestHistory()
        self._answer = self._history.answer_token_ids
        self._attempt: asyncio.Timeout | None = None

    async def run(self) -> None:
        """Raises RequestError if the mesh refuses the request, or gives up on it."""
        clock = self._clock
        backoff = Backoff(FIRST_PAUSE_S, LONGEST_PAUSE_S)
        give_up_at = None
        while len(self._answer) < self._max_tokens:
            try:
                await self._try(self._route())
            except TimeoutError:  # It moves off a worker that is switching.
                self._history.was_admitted = True
                give_up_at = None
            except RequestError as error:
                give_up_at = give_up_at or clock() + self._context.settings.resume_timeout_s
                if not self._may_retry(error) or clock() >= give_up_at:
                    raise
                await asyncio.sleep(backoff.next_pause_s())

    def move_from(self, switching: SimulatedWorker) -> bool:
        """Ends an attempt that is on this worker or waits for it, if it can go elsewhere."""
        if not self._attempt or self._attempt.when():
            return False
        is_decoding_there = self._decision.decode_worker.incarnation == switching.incarnation
        prefill = self._decision.awaited_prefill
        if not (is_decoding_there or (prefill and prefill.incarnation == switching.incarnation)):
            return False
        try:
            replica = self._route().decode
        except RequestError:
            return False
        if is_decoding_there and replica.load >= replica.capacity:
            return False
        self._attempt.reschedule(self._clock())
        return True

    def _may_retry(self, error: RequestError) -> bool:
        history = self._history
        if error.code is Code.OVERLOADED and not history.was_admitted:
            num_decodes = len(self._context.router.snapshot.decodes)
            return len(history.tried) < min(MAX_FULL_WORKERS, num_decodes)
        return error.code is not Code.INVALID and history.is_under_way

    def _route(self) -> RoutingDecision:
        router = self._context.router
        decision = router.route(self._prompt, self._max_tokens - len(self._answer), self._history)
        if decision is None:
            num_tokens = len(self._token_ids) + self._max_tokens
            raise invalid(
                "prompt", f"its {num_tokens} tokens with the answer exceed context_length"
            )
        return decision

    async def _try(self, decision: RoutingDecision) -> None:
        """One attempt, on one decode worker. `move_from` ends it with a TimeoutError."""
        worker = self._context.workers[decision.decode_worker.incarnation]
        self._history.tried.add(worker.incarnation)
        self._decision = decision
        self._arrival = next_arrival(self._history.was_admitted)
        self._is_resumed = self._history.was_admitted
        worker.cores.delay(self._context.costs.decode.request_s)
        try:
            with decision, worker.lifecycle.call():
                async with asyncio.timeout(None) as self._attempt:
                    while len(self._answer) < self._max_tokens:
                        try:
                            await self._generate(worker)
                        except RetractedError:
                            self._is_resumed = True
        finally:
            self._attempt = None

    async def _generate(self, worker: SimulatedWorker) -> None:
        decision = self._decision
        settings = cast(DecodeSettings, worker.spec.settings)
        local = self._engine_request(RequestKind.LOCAL)
        is_local = False
        if decision.local_prefill == LOCAL_PREFILL_AUTO and decision.prefills:
            best = decision.prefill_choices[0]
            is_local = await is_faster_here(
                worker.replica, local, best, settings.short_prompt_tokens
            )
        if is_local or not await self._try_prefill_workers(worker, settings.hold_first_token):
            async with worker.replica.admit(local) as admitted:
                await self._stream_tokens(admitted)

    async def _try_prefill_workers(self, decode: SimulatedWorker, holds_first_token: bool) -> bool:
        """Returns False if the decode worker should compute the prompt itself."""
        error = RequestError(Code.UNAVAILABLE, "no prefill worker is available")
        may_be_local = bool(self._decision.local_prefill)
        for choice in self._decision.prefill_choices:
            prefill = self._context.workers.get(choice.incarnation)
            if prefill is None or not prefill.is_ready:
                continue
            if len(self._token_ids) + len(self._answer) > prefill.spec.context_length:
                may_be_local = True
                continue
            request = self._engine_request(RequestKind.RECEIVED)
            async with decode.replica.admit(request) as admitted:
                if not prefill.is_ready:
                    continue
                try:
                    await self._receive(request, admitted, prefill, decode, holds_first_token)
                except RequestError as refusal:
                    error = refusal
                    continue
                await self._stream_tokens(admitted)
                return True
        if not may_be_local:
            raise RequestError(error.code, f"{error}, and gateway.local_prefill is never")
        return False

    async def _receive(
        self,
        request: EngineRequest,
        admitted: AdmittedRequest,
        prefill: SimulatedWorker,
        decode: SimulatedWorker,
        holds_first_token: bool,
    ) -> None:
        held_tokens = []

        def on_first_token(token_id: int) -> None:
            goes_on = not admitted.add_first_token(token_id)
            if holds_first_token and goes_on and not self._answer and decode.replica.is_decoding:
                held_tokens.append(token_id)
            else:
                self._send(token_id)

        await self._context.handoffs.run(request, admitted, prefill, decode, on_first_token)
        if request.max_new_tokens > 1:
            admitted.resume()
        for token_id in held_tokens:
            await admitted.wait_until_running()
            self._send(token_id)

    async def _stream_tokens(self, admitted: RequestHandle) -> None:
        """A task that woke for each token would take much of a simulation's time."""
        ended: asyncio.Future[None] = asyncio.Future()

        def on_update(update: Progress | Exception) -> None:
            if ended.done():
                return
            if isinstance(update, Exception):
                ended.set_exception(update)
                return
            for token in update.tokens:
                self._send(token.id)
            if update.finish_reason:
                ended.set_result(None)

        if len(self._answer) < self._max_tokens:
            admitted.forward(on_update)
            await ended

    def _send(self, token_id: int) -> None:
        self._answer.append(token_id)
        self._history.was_admitted = True
        self._decision.on_prompt_done()
        self._arrivals.append(self._clock())

    def _engine_request(self, kind: RequestKind) -> EngineRequest:
        return EngineRequest(
            self._token_ids + self._answer,
            self._sampling,
            self._max_tokens - len(self._answer),
            kind,
            request_id=self._request_id,
            arrival=self._arrival,
            is_resumed=self._is_resumed,
            is_paced=True,
        )
