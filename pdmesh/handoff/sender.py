"""The prefill side of a handoff (see states.py)."""

from collections import deque
from collections.abc import Sequence

from pdmesh.handoff.states import HandoffError, Phase, Side, extents
from pdmesh.kv.leg import Piece
from pdmesh.kv.plan import Plan
from pdmesh.kv.spans import PageTable
from pdmesh.v1.prefill_pb2 import Confirmation, KvChunk, PrefillRequest, PrefillResponse
from pdmesh.v1.sampling_pb2 import Token


def wanted_from(plan: Plan, num_tokens: int, from_tokens: Sequence[int]) -> list[int]:
    """Checks from which token on the decode worker wants each pool. None given is all it needs."""
    size, pools = plan.destinations[0].page_size, plan.destinations[0].pools
    earliest = [pool.first_live_token(num_tokens) // size * size for pool in pools]
    wanted = list(from_tokens or earliest)
    if len(wanted) != len(pools) or not all(
        first <= start <= end and start % size == 0
        for first, start, end in zip(earliest, wanted, extents(plan, num_tokens), strict=True)
    ):
        raise HandoffError(f"from_tokens is {wanted[:8]}, which are not pages that it can need")
    return wanted


class Sender(Side):
    """Its driver holds the wanted pages, and each unread piece's staging, while it is OPEN."""

    def __init__(
        self,
        plan: Plan,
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
        self._computed = 0
        self._announced = wanted_from(plan, num_tokens, from_tokens)
        self._ends = extents(plan, num_tokens)
        self._waiting_since = 0.0
        self._first_token_sent = False
        self.unread: deque[Piece] = deque()

    @property
    def deadline(self) -> float | None:
        return self._waiting_since + self._hold_timeout_s if self.unread else None

    def _overdue(self) -> str:
        return f"no chunk was read for {self._hold_timeout_s:g} s (hold_timeout_s)"

    def on_cached(self, num_tokens: int) -> list[PrefillResponse]:
        """The prompt's first tokens were found in the cache, and can go before any step ends."""
        self._computed = num_tokens
        return [PrefillResponse(cached_tokens=num_tokens)] if num_tokens else []

    def on_computed(self, end: int, first_token: Token | None, now: float) -> list[PrefillResponse]:
        """The KV of the tokens before `end` is in the pages."""
        self.check(now)
        self._computed = end
        if first_token is None:
            return []
        self._first_token_sent = True
        return [PrefillResponse(first_token=first_token), *self._confirm_if_read()]

    def next_piece(self) -> Piece | None:
        """What to prepare and announce next, if anything is ready."""
        for leg, start, end in zip(self._plan.legs, self._announced, self._ends, strict=True):
            size = leg.destination.page_size
            if self._computed < self._num_tokens:
                # The rest of the page is still to come, and a state is not yet the last.
                end = 0 if leg.is_state else self._computed // size * size
            end = min(end, start + leg.piece_pages * size)
            if start < end:
                first, last = start // leg.source.page_size, leg.source.pages_for(end)
                return Piece(leg.pool, start, end, self._pages[leg.pool][first:last])
        return None

    def announce(self, piece: Piece, now: float) -> list[PrefillResponse]:
        """The next piece is packed and has its checksums, where the plan calls for those."""
        self.check(now)
        if not self.unread:
            self._waiting_since = now
        self.unread.append(piece)
        self._announced[piece.pool] = piece.end
        chunk = KvChunk(
            pool=piece.pool,
            start_token=piece.start,
            end_token=piece.end,
            pages=() if self._plan.legs[piece.pool].staged else piece.source_pages,
            replica=piece.source_replica,
            staging_offset=piece.source_staging,
            checksums=piece.checksums,
        )
        return [PrefillResponse(chunk=chunk)]

    def on_message(self, message: PrefillRequest, now: float) -> list[PrefillResponse]:
        """An acknowledgement, which takes the oldest piece from `unread`."""
        self.check(now)
        if not (message.HasField("read") and self.unread):
            self.fail("the decode worker sent a message out of turn")
        if (message.read.pool, message.read.end_token) != (self.unread[0].pool, self.unread[0].end):
            self.fail("the decode worker acknowledged the wrong chunk")
        self.unread.popleft()
        self._waiting_since = now
        return self._confirm_if_read()

    def _confirm_if_read(self) -> list[PrefillResponse]:
        if self.unread or self._announced != self._ends or not self._first_token_sent:
            return []
        self.phase = Phase.CONFIRMED
        return [PrefillResponse(confirmation=Confirmation())]
