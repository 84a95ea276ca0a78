"""The prefill side of a handoff, as a state machine. states.py has the order of the messages."""

from collections import deque
from collections.abc import Sequence

from pdmesh.kv.spans import PageTable
from pdmesh.kv_transfer.plan.pool_plan import Chunk, PoolPlan
from pdmesh.kv_transfer.plan.transfer_plan import TransferPlan
from pdmesh.kv_transfer.protocol.states import HandoffError, HandoffSide, Phase, end_tokens
from pdmesh.v1.prefill_pb2 import Confirmation, KvChunk, PrefillRequest, PrefillResponse
from pdmesh.v1.sampling_pb2 import Token


def checked_from_tokens(
    plan: TransferPlan, num_tokens: int, from_tokens: Sequence[int]
) -> list[int]:
    """Returns the first token that the decode worker wants of each pool.

    An empty `from_tokens` asks for all that attention can still see.
    """
    geometry = plan.destinations[0]
    page_size = geometry.page_size
    earliest = [
        pool.first_live_token(num_tokens) // page_size * page_size for pool in geometry.pools
    ]
    wanted = list(from_tokens or earliest)
    if len(wanted) != len(earliest) or not all(
        first <= start <= end and start % page_size == 0
        for first, start, end in zip(earliest, wanted, end_tokens(plan, num_tokens), strict=True)
    ):
        raise HandoffError(f"from_tokens is {wanted[:8]}, which are not pages that it can need")
    return wanted


class Sender(HandoffSide):
    """While it is OPEN, its driver holds the prompt's pages and each unread chunk's staging."""

    def __init__(
        self,
        plan: TransferPlan,
        pages: PageTable,
        num_tokens: int,
        from_tokens: Sequence[int],
        hold_timeout_s: float,
    ) -> None:
        """`pages` may grow as the prompt is computed."""
        self._plan = plan
        self._pages = pages
        self._num_tokens = num_tokens
        self._hold_timeout_s = hold_timeout_s
        self._num_computed = 0
        self._announced = checked_from_tokens(plan, num_tokens, from_tokens)
        """For each pool, the token at which its next chunk starts."""
        self._ends = end_tokens(plan, num_tokens)
        self._waiting_since = 0.0
        self._has_sent_first_token = False
        self.unread: deque[Chunk] = deque()
        """The chunks that are announced and not yet acknowledged, oldest first."""

    @property
    def deadline(self) -> float | None:
        return self._waiting_since + self._hold_timeout_s if self.unread else None

    def _timeout_reason(self) -> str:
        return f"no chunk was read for {self._hold_timeout_s:g} s (hold_timeout_s)"

    def on_cached(self, num_tokens: int) -> list[PrefillResponse]:
        """This many tokens hit the prefix cache, so they can be sent before any step ends."""
        self._num_computed = num_tokens
        return [PrefillResponse(cached_tokens=num_tokens)] if num_tokens else []

    def on_computed(self, end: int, first_token: Token | None, now: float) -> list[PrefillResponse]:
        """The KV of the tokens before `end` is now in the pages."""
        self.check(now)
        self._num_computed = end
        if first_token is None:
            return []
        self._has_sent_first_token = True
        return [PrefillResponse(first_token=first_token), *self._confirm_if_all_read()]

    def next_chunk(self) -> Chunk | None:
        """Returns the chunk to prepare and announce next, if one is computed."""
        for pool_plan in self._plan.pool_plans:
            start = self._announced[pool_plan.pool]
            max_tokens = pool_plan.chunk_pages * pool_plan.destination.page_size
            end = min(self._sendable_end(pool_plan), start + max_tokens)
            if start < end:
                first_page = start // pool_plan.source.page_size
                end_page = pool_plan.source.pages_for(end)
                pages = self._pages[pool_plan.pool][first_page:end_page]
                return Chunk(pool_plan.pool, start, end, pages)
        return None

    def _sendable_end(self, pool_plan: PoolPlan) -> int:
        """A partly filled page, and a recurrent state, wait until the whole prompt is computed."""
        if self._num_computed >= self._num_tokens:
            return self._ends[pool_plan.pool]
        if pool_plan.is_state:
            return 0
        page_size = pool_plan.destination.page_size
        return self._num_computed // page_size * page_size

    def announce(self, chunk: Chunk, now: float) -> list[PrefillResponse]:
        """The next chunk is packed and has its checksums, where the plan calls for those."""
        self.check(now)
        if not self.unread:
            self._waiting_since = now
        self.unread.append(chunk)
        self._announced[chunk.pool] = chunk.end
        announcement = KvChunk(
            pool=chunk.pool,
            start_token=chunk.start,
            end_token=chunk.end,
            pages=() if self._plan.pool_plans[chunk.pool].staged else chunk.source_pages,
            replica=chunk.source_replica,
            staging_offset=chunk.source_staging,
            checksums=chunk.checksums,
        )
        return [PrefillResponse(chunk=announcement)]

    def on_message(self, message: PrefillRequest, now: float) -> list[PrefillResponse]:
        """The only message that may follow the opening acknowledges the oldest unread chunk."""
        self.check(now)
        if not (message.HasField("read") and self.unread):
            self.fail("the decode worker sent a message out of turn")
        oldest = self.unread[0]
        if message.read.pool != oldest.pool or message.read.end_token != oldest.end:
            self.fail("the decode worker acknowledged the wrong chunk")
        self.unread.popleft()
        self._waiting_since = now
        return self._confirm_if_all_read()

    def _confirm_if_all_read(self) -> list[PrefillResponse]:
        if self.unread or self._announced != self._ends or not self._has_sent_first_token:
            return []
        self.phase = Phase.CONFIRMED
        return [PrefillResponse(confirmation=Confirmation())]
