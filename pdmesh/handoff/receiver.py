"""The decode side of a handoff (see states.py). Nothing that the peer says is trusted."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from pdmesh.handoff.states import Phase, Side, extents
from pdmesh.handoff.tokens import is_in_vocabulary
from pdmesh.kv.leg import Piece
from pdmesh.kv.plan import Plan
from pdmesh.kv.spans import PageTable
from pdmesh.v1.prefill_pb2 import ChunkRead, KvChunk, PrefillRequest, PrefillResponse
from pdmesh.v1.sampling_pb2 import Token


@dataclass(frozen=True)
class Timeouts:
    peer_s: float
    read_s: float


class Receiver(Side):
    """It has one read under way at a time. Its pages may be used once the phase is CONFIRMED."""

    def __init__(
        self,
        plan: Plan,
        pages: PageTable,
        num_tokens: int,
        from_tokens: Sequence[int],
        vocab_size: int,
        timeouts: Timeouts,
        now: float,
    ) -> None:
        self._plan = plan
        self._pages = pages
        self._ends = extents(plan, num_tokens)
        self._vocab_size = vocab_size
        self._timeouts = timeouts
        self._announced = list(from_tokens)
        self._unread: deque[Piece] = deque()
        self._has_first_token = False
        self._heard_at = self._read_started_at = now
        self.cached_tokens = 0
        """Those that the prefill worker didn't have to compute."""
        self.queued_s = 0.0
        """How long the prefill worker says that the prompt waited."""
        self.reading: Piece | None = None
        """If the handoff is given up, this piece's destination must go into quarantine."""

    @property
    def deadline(self) -> float:
        if self.reading:
            return self._read_started_at + self._timeouts.read_s
        return self._heard_at + self._timeouts.peer_s

    @property
    def _all_read(self) -> bool:
        return self._announced == self._ends and not (self._unread or self.reading)

    @property
    def is_ahead(self) -> bool:
        """Prefill is still computing, and nothing waits for the read under way."""
        return not (self._has_first_token or self._unread or self._announced == self._ends)

    def _overdue(self) -> str:
        if self.reading:
            return f"a chunk took over {self._timeouts.read_s:g} s to read (transfer_timeout_s)"
        return f"the prefill worker was silent for {self._timeouts.peer_s:g} s (handoff_timeout_s)"

    def on_message(self, message: PrefillResponse, now: float) -> Token | None:
        """Returns the answer's first token, when this is it."""
        self.check(now)
        self._heard_at = now
        match message.WhichOneof("message"):
            case "chunk":
                self._unread.append(self._piece(message.chunk))
            case "cached_tokens" if message.cached_tokens < self._ends[0]:
                self.cached_tokens = message.cached_tokens
            case "first_token" if not self._has_first_token:
                token = message.first_token
                if not is_in_vocabulary(token, self._vocab_size):
                    self.fail("the prefill worker sent a token outside the vocabulary")
                self._has_first_token, self.queued_s = True, message.queued_s
                return token
            case "confirmation" if self._has_first_token and self._all_read:
                self.phase = Phase.CONFIRMED
            case kind:
                self.fail(f"the prefill worker sent {kind or 'an empty message'} out of turn")
        return None

    def _piece(self, chunk: KvChunk) -> Piece:
        pool, start, end = chunk.pool, chunk.start_token, chunk.end_token
        if pool >= len(self._ends):
            self.fail(f"pool {pool} was announced, and there are {len(self._ends)}")
        leg, announced = self._plan.legs[pool], self._announced[pool]
        whole_pages = end == self._ends[pool] or end % leg.destination.page_size == 0
        first, last = map(leg.destination.pages_for, (start, end))
        in_order = announced == start < end <= self._ends[pool]
        if not (in_order and whole_pages and last - first <= leg.piece_pages):
            self.fail(f"tokens {start} to {end} were announced after {announced}")
        count = leg.source.pages_for(end) - start // leg.source.page_size
        if len(chunk.pages) != (0 if leg.staged else count):
            self.fail(f"tokens {start} to {end} were announced with the wrong number of pages")
        if len(chunk.checksums) != leg.checksums * len(leg.routes) or chunk.staging_offset >> 62:
            self.fail(f"tokens {start} to {end} were announced against the agreement")
        self._announced[pool] = end
        return Piece(
            pool,
            start,
            end,
            list(chunk.pages),
            self._pages[pool][first:last],
            source_replica=chunk.replica,
            source_staging=chunk.staging_offset,
            checksums=list(chunk.checksums),
        )

    def start_read(self, now: float) -> Piece | None:
        """The read to start now, if there is one."""
        if self.phase is not Phase.OPEN or self.reading or not self._unread:
            return None
        self._read_started_at = now
        self.reading = self._unread.popleft()
        return self.reading

    def on_read_end(self, error: str | None, now: float) -> PrefillRequest:
        """The read has really ended. Returns its acknowledgement."""
        read, self.reading, self._heard_at = self.reading, None, now
        self.check(now)
        if read is None or error is not None:
            self.fail(f"a read failed: {error}")
        return PrefillRequest(read=ChunkRead(pool=read.pool, end_token=read.end))
