"""The prefill worker's gRPC end: it answers handshakes, and serves each handoff's call."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence

from opentelemetry.trace import Span

from pdmesh.errors import Code, RequestError, invalid
from pdmesh.kv_transfer.interface import Source, TransferStats
from pdmesh.kv_transfer.plan.transfer_plan import TransferPlan
from pdmesh.kv_transfer.protocol import negotiation
from pdmesh.kv_transfer.protocol.mismatch import MismatchError
from pdmesh.kv_transfer.protocol.sender import Sender, checked_from_tokens
from pdmesh.kv_transfer.protocol.states import HANDOFF_METHOD, HandoffError
from pdmesh.kv_transfer.replica import TransferReplica
from pdmesh.kv_transfer.sending import SendDriver
from pdmesh.kv_transfer.transport.base import TransportError
from pdmesh.rpc.ranks import wait_for_all
from pdmesh.rpc.status import Context
from pdmesh.telemetry import tracing
from pdmesh.v1.prefill_pb2 import (
    Agreement,
    HandshakeRequest,
    HandshakeResponse,
    OpenHandoff,
    PrefillRequest,
    PrefillResponse,
    Refusal,
)
from pdmesh.v1.transport_pb2 import TransportEndpoint
from pdmesh.v1.worker_pb2 import WorkerInfo

log = logging.getLogger(__name__)

MAX_CACHED_PLANS = 1024

Requests = AsyncIterator[PrefillRequest]


class OutgoingHandoff:
    """A handoff that a decode worker has opened, and whose prompt is still to be computed."""

    def __init__(
        self,
        opening: OpenHandoff,
        plan: TransferPlan,
        requests: Requests,
        context: Context,
        hold_timeout_s: float,
        span: Span,
    ) -> None:
        self.opening = opening
        self.span = span
        self.peer = opening.decode_incarnation or context.peer()
        """The decode worker, whose quotas the handoff's pages and staging count against."""
        self.from_tokens = checked_from_tokens(plan, len(opening.token_ids), opening.from_tokens)
        """For each pool, the first token whose KV the decode worker wants."""
        self._plan = plan
        self._requests = requests
        self._context = context
        self._hold_timeout_s = hold_timeout_s
        self._opened_at = time.monotonic()

    async def send(self, source: Source, replica: TransferReplica) -> None:
        """Announces each chunk as it is computed, and returns when the pages are needed no more."""
        queued_s = time.monotonic() - self._opened_at
        num_tokens = len(self.opening.token_ids)
        sender = Sender(
            self._plan, source.pages, num_tokens, self.from_tokens, self._hold_timeout_s
        )

        async def write(reply: PrefillResponse) -> None:
            if reply.HasField("first_token"):
                reply.queued_s = queued_s
            try:
                async with asyncio.timeout(self._hold_timeout_s):
                    await self._context.write(reply)
            except TimeoutError:
                sender.fail("the decode worker stopped listening")

        self.span.set_attribute("pdmesh.cached_tokens", source.num_cached)
        for reply in sender.on_cached(source.num_cached):
            await write(reply)
        driver = SendDriver(sender, self._plan, replica, self.peer, self.span)
        await driver.run(source.progress, self._requests, write)


class HandoffServer:
    """It keeps no state about its peers: each handoff repeats the fields of its handshake."""

    def __init__(
        self,
        info: WorkerInfo,
        replicas: Sequence[TransferReplica],
        hold_timeout_s: float,
        stats: TransferStats,
    ) -> None:
        """A transport that turns out not to start is removed from `info`."""
        self._info = info
        self._ranks = [rank for replica in replicas for rank in replica.ranks]
        self._hold_timeout_s = hold_timeout_s
        self._stats = stats
        self._cached_plan = functools.lru_cache(MAX_CACHED_PLANS)(self._make_plan)

    async def handshake(self, request: HandshakeRequest) -> HandshakeResponse:
        """Raises RequestError if the two workers fit, but no common transport starts here."""
        try:
            plan = self._cached_plan(request.SerializeToString())
        except MismatchError as error:
            return HandshakeResponse(refusal=Refusal(mismatches=error.mismatches))
        endpoints = await self._endpoints(negotiation.common_transports(self._info, request))
        if plan.terms.staged:
            await wait_for_all(rank.warm_up_packing(plan) for rank in self._ranks)
        return HandshakeResponse(agreement=Agreement(endpoints=endpoints, terms=plan.terms))

    @contextlib.asynccontextmanager
    async def accept(
        self, requests: Requests, context: Context, check: Callable[[OpenHandoff], None]
    ) -> AsyncIterator[OutgoingHandoff]:
        """Surrounds one `Prefill` call. Every failure of the handoff leaves it as a RequestError.

        `check` sees the opening message first, and refuses it by raising RequestError.
        """
        with tracing.rpc_server_span(HANDOFF_METHOD, context.invocation_metadata()) as span:
            opening = await self._read_opening(requests)
            check(opening)
            span.set_attribute("pdmesh.request_id", opening.request_id)
            try:
                plan = self._cached_plan(opening.handshake.SerializeToString())
                yield OutgoingHandoff(opening, plan, requests, context, self._hold_timeout_s, span)
            except HandoffError as error:
                log.warning("gave up the handoff of %s: %s", opening.request_id, error)
                self._stats.handoffs_failed += 1
                raise RequestError(Code.ABORTED, str(error)) from None
            except MismatchError as error:
                raise invalid("handshake", f"it is refused over {error}") from None

    def _make_plan(self, serialized_handshake: bytes) -> TransferPlan:
        return negotiation.agree(self._info, HandshakeRequest.FromString(serialized_handshake))

    async def _endpoints(self, transports: list[str]) -> list[TransportEndpoint]:
        """Returns every rank's endpoint for the first of the transports that starts on them all."""
        for name in transports:
            try:
                return await wait_for_all(rank.endpoint(name) for rank in self._ranks)
            except TransportError:
                offered = self._info.transports
                offered[:] = [other for other in offered if other != name]
        raise RequestError(Code.UNAVAILABLE, f"{', '.join(transports)} can't start on this worker")

    async def _read_opening(self, requests: Requests) -> OpenHandoff:
        try:
            async with asyncio.timeout(self._hold_timeout_s):
                message = await anext(requests)
        except (StopAsyncIteration, TimeoutError):
            message = PrefillRequest()
        if not message.HasField("open"):
            raise invalid("open", "must be the first message")
        return message.open
