"""The prefill side of a handoff (see states.py)."""

from collections import deque

from pdmesh.handoff.states import Phase, Side
from pdmesh.kv.allocator import PageTable
from pdmesh.kv.geometry import Geometry
from pdmesh.v1.prefill_pb2 import (
    Confirmation,
    KvChunk,
    PrefillRequest,
    PrefillResponse,
    SourcePages,
)
from pdmesh.v1.sampling_pb2 import Token


class Sender(Side):
    """Its driver holds `pages` for as long as the phase is OPEN, and may reuse them after."""

    def __init__(
        self,
        geometry: Geometry,
        pages: PageTable,
        num_tokens: int,
        from_token: int,
        hold_timeout_s: float,
    ) -> None:
        self._geometry = geometry
        self._pages = pages
        self._num_tokens = num_tokens
        self._announced = from_token
        self._hold_timeout_s = hold_timeout_s
        self._unread: deque[int] = deque()
        self._waiting_since = 0.0
        self._first_token_sent = False
        if from_token > num_tokens or from_token % geometry.page_size:
            self.fail(f"kv_from_token is {from_token}, which starts no page of the prompt")

    @property
    def deadline(self) -> float | None:
        return self._waiting_since + self._hold_timeout_s if self._unread else None

    def _overdue(self) -> str:
        return f"no chunk was read for {self._hold_timeout_s:g} s (hold_timeout_s)"

    def on_computed(self, end: int, first_token: Token | None, now: float) -> list[PrefillResponse]:
        """The KV of the tokens before `end` is in the pages."""
        self.check(now)
        messages = []
        if end < self._num_tokens:
            end -= end % self._geometry.page_size  # The rest of the page is still to be written.
        if end > self._announced:
            first, last = map(self._geometry.pages_for, (self._announced, end))
            groups = [SourcePages(pages=pages[first:last]) for pages in self._pages]
            chunk = KvChunk(start_token=self._announced, end_token=end, groups=groups)
            messages.append(PrefillResponse(chunk=chunk))
            if not self._unread:
                self._waiting_since = now
            self._unread.append(end)
            self._announced = end
        if first_token is not None:
            self._first_token_sent = True
            messages.append(PrefillResponse(first_token=first_token))
        return messages + self._confirm_if_read()

    def on_message(self, message: PrefillRequest, now: float) -> list[PrefillResponse]:
        self.check(now)
        if not (message.HasField("read") and self._unread):
            self.fail("the decode worker sent a message out of turn")
        if message.read.end_token != self._unread.popleft():
            self.fail("the decode worker acknowledged the wrong chunk")
        self._waiting_since = now
        return self._confirm_if_read()

    def _confirm_if_read(self) -> list[PrefillResponse]:
        if self._unread or not self._first_token_sent:
            return []
        self.phase = Phase.CONFIRMED
        return [PrefillResponse(confirmation=Confirmation())]
