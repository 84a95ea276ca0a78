"""The prefill side of a handoff (see states.py)."""

from collections import deque

from pdmesh.handoff.states import Phase, Side
from pdmesh.kv.allocator import PageTable
from pdmesh.kv.plan import Piece, Plan
from pdmesh.v1.prefill_pb2 import (
    Confirmation,
    KvChunk,
    PrefillRequest,
    PrefillResponse,
    SourcePages,
)
from pdmesh.v1.sampling_pb2 import Token


class Sender(Side):
    """Its driver holds `pages`, and the staging of each unread piece, while the phase is OPEN."""

    def __init__(
        self, plan: Plan, pages: PageTable, num_tokens: int, from_token: int, hold_timeout_s: float
    ) -> None:
        self._plan = plan
        self._pages = pages
        self._num_tokens = num_tokens
        self._hold_timeout_s = hold_timeout_s
        self._computed = 0
        self._announced = from_token
        self._waiting_since = 0.0
        self._first_token_sent = False
        self.unread: deque[Piece] = deque()
        if from_token > num_tokens or from_token % plan.destination.page_size:
            self.fail(f"kv_from_token is {from_token}, which starts no page of the prompt")

    @property
    def deadline(self) -> float | None:
        return self._waiting_since + self._hold_timeout_s if self.unread else None

    def _overdue(self) -> str:
        return f"no chunk was read for {self._hold_timeout_s:g} s (hold_timeout_s)"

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
        plan, start, end = self._plan, self._announced, self._computed
        if end < self._num_tokens:
            end -= end % plan.destination.page_size  # The rest of the page is still to come.
        end = min(end, start + plan.piece_pages * plan.destination.page_size)
        if end <= start:
            return None
        first, last = start // plan.source.page_size, plan.source.pages_for(end)
        return Piece(start, end, [pages[first:last] for pages in self._pages])

    def announce(self, piece: Piece, now: float) -> list[PrefillResponse]:
        """The next piece is packed and has its checksums, where the plan calls for those."""
        self.check(now)
        if not self.unread:
            self._waiting_since = now
        self.unread.append(piece)
        self._announced = piece.end
        chunk = KvChunk(
            start_token=piece.start,
            end_token=piece.end,
            replica=piece.source_replica,
            staging_offset=piece.source_staging,
            checksums=piece.checksums,
        )
        if not self._plan.staged:
            chunk.groups.extend(SourcePages(pages=pages) for pages in piece.source_pages)
        return [PrefillResponse(chunk=chunk)]

    def on_message(self, message: PrefillRequest, now: float) -> list[PrefillResponse]:
        """An acknowledgement, which takes the oldest piece from `unread`."""
        self.check(now)
        if not (message.HasField("read") and self.unread):
            self.fail("the decode worker sent a message out of turn")
        if message.read.end_token != self.unread[0].end:
            self.fail("the decode worker acknowledged the wrong chunk")
        self.unread.popleft()
        self._waiting_since = now
        return self._confirm_if_read()

    def _confirm_if_read(self) -> list[PrefillResponse]:
        if self.unread or self._announced < self._num_tokens or not self._first_token_sent:
            return []
        self.phase = Phase.CONFIRMED
        return [PrefillResponse(confirmation=Confirmation())]
