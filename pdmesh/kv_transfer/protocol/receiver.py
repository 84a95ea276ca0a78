"""The decode side of a handoff, as a state machine. Nothing that the peer says is trusted."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from pdmesh.kv.spans import PageTable
from pdmesh.kv_transfer.plan.pool_plan import Chunk, PoolPlan
from pdmesh.kv_transfer.plan.transfer_plan import TransferPlan
from pdmesh.kv_transfer.protocol.states import HandoffSide, Phase, end_tokens
from pdmesh.sampling.tokens import is_in_vocabulary
from pdmesh.v1.prefill_pb2 import ChunkRead, KvChunk, PrefillRequest, PrefillResponse
from pdmesh.v1.sampling_pb2 import Token

STAGING_OFFSET_LIMIT = 1 << 62
"""Below this, adding a block's offset and length can't overflow an int64."""
MAX_STAGED_READS = 2
"""With this many staged chunks under way, one is read while another is scattered."""


@dataclass(frozen=True)
class Timeouts:
    peer_s: float
    """How long the prefill worker may be silent."""
    read_s: float
    """How long one chunk's read may take."""


class Receiver(HandoffSide):
    """Its pages may be used once the phase is CONFIRMED."""

    def __init__(
        self,
        plan: TransferPlan,
        pages: PageTable,
        num_tokens: int,
        from_tokens: Sequence[int],
        vocab_size: int,
        timeouts: Timeouts,
        now: float,
    ) -> None:
        self._plan = plan
        self._pages = pages
        self._ends = end_tokens(plan, num_tokens)
        self._vocab_size = vocab_size
        self._timeouts = timeouts
        self._announced = list(from_tokens)
        """For each pool, the token at which its next chunk must start."""
        self._unread: deque[Chunk] = deque()
        self._has_first_token = False
        self._last_active_at = now
        self._read_started_at = now
        self.cached_tokens = 0
        """The prompt tokens that the prefill worker found in its prefix cache."""
        self.queued_s = 0.0
        """How long the prompt waited in the prefill worker's queue, by that worker's word."""
        self.reading: deque[Chunk] = deque()
        """The chunks being read, oldest first, which are all of one pool.

        If the handoff is given up, their pages must go into quarantine.
        """

    @property
    def deadline(self) -> float:
        if self.reading:
            return self._read_started_at + self._timeouts.read_s
        return self._last_active_at + self._timeouts.peer_s

    def _timeout_reason(self) -> str:
        if self.reading:
            return f"a chunk took over {self._timeouts.read_s:g} s to read (transfer_timeout_s)"
        return f"the prefill worker was silent for {self._timeouts.peer_s:g} s (handoff_timeout_s)"

    @property
    def read_can_wait(self) -> bool:
        """Whether prefill is still computing, and no other chunk waits behind the current read."""
        return not (self._has_first_token or self._unread or self._announced == self._ends)

    @property
    def _has_read_all(self) -> bool:
        return self._announced == self._ends and not (self._unread or self.reading)

    def on_message(self, message: PrefillResponse, now: float) -> Token | None:
        """Returns the answer's first token, if the message brings it."""
        self.check(now)
        self._last_active_at = now
        match message.WhichOneof("message"):
            case "chunk":
                self._on_announcement(message.chunk)
            case "cached_tokens" if message.cached_tokens < self._ends[0]:
                self.cached_tokens = message.cached_tokens
            case "first_token" if not self._has_first_token:
                if not is_in_vocabulary(message.first_token, self._vocab_size):
                    self.fail("the prefill worker sent a token outside the vocabulary")
                self._has_first_token = True
                self.queued_s = message.queued_s
                return message.first_token
            case "confirmation" if self._has_first_token and self._has_read_all:
                self.phase = Phase.CONFIRMED
            case kind:
                self.fail(f"the prefill worker sent {kind or 'an empty message'} out of turn")
        return None

    def _on_announcement(self, announcement: KvChunk) -> None:
        pool = announcement.pool
        if pool >= len(self._ends):
            self.fail(f"pool {pool} was announced, and there are {len(self._ends)}")
        pool_plan = self._plan.pool_plans[pool]
        if fault := self._find_fault(announcement, pool_plan):
            tokens = f"tokens {announcement.start_token} to {announcement.end_token}"
            self.fail(f"{tokens} were announced {fault}")
        self._announced[pool] = announcement.end_token
        first_page = pool_plan.destination.pages_for(announcement.start_token)
        end_page = pool_plan.destination.pages_for(announcement.end_token)
        chunk = Chunk(
            pool,
            announcement.start_token,
            announcement.end_token,
            source_pages=list(announcement.pages),
            destination_pages=self._pages[pool][first_page:end_page],
            source_replica=announcement.replica,
            source_staging=announcement.staging_offset,
            checksums=list(announcement.checksums),
        )
        self._unread.append(chunk)

    def _find_fault(self, announcement: KvChunk, pool_plan: PoolPlan) -> str | None:
        """Says how the announcement departs from the plan, if it does."""
        start, end = announcement.start_token, announcement.end_token
        source, destination = pool_plan.source, pool_plan.destination
        expected_start = self._announced[pool_plan.pool]
        pool_end = self._ends[pool_plan.pool]

        is_next = expected_start == start < end <= pool_end
        has_whole_pages = end == pool_end or end % destination.page_size == 0
        num_pages = destination.pages_for(end) - destination.pages_for(start)
        if not (is_next and has_whole_pages and num_pages <= pool_plan.chunk_pages):
            return f"after {expected_start}"

        num_source_pages = source.pages_for(end) - start // source.page_size
        if len(announcement.pages) != (0 if pool_plan.staged else num_source_pages):
            return "with the wrong number of pages"

        num_checksums = len(pool_plan.routes) if pool_plan.checksums else 0
        is_addressable = announcement.staging_offset < STAGING_OFFSET_LIMIT
        if len(announcement.checksums) != num_checksums or not is_addressable:
            return "against the agreement"
        return None

    def start_read(self, now: float) -> Chunk | None:
        """Returns the chunk to start reading now, if there is one."""
        if self.phase is not Phase.OPEN or not self._unread:
            return None
        if not self.reading:
            self._read_started_at = now
        elif not self._may_read_ahead(self._unread[0]):
            return None
        self.reading.append(self._unread.popleft())
        return self.reading[-1]

    def _may_read_ahead(self, chunk: Chunk) -> bool:
        is_staged = self._plan.pool_plans[chunk.pool].staged
        is_same_pool = chunk.pool == self.reading[0].pool
        return is_staged and is_same_pool and len(self.reading) < MAX_STAGED_READS

    def on_read_end(self, error: str | None, now: float) -> PrefillRequest:
        """The oldest read has really ended. Returns the acknowledgement to send."""
        chunk = self.reading.popleft()
        self._last_active_at = now
        self._read_started_at = now  # Until now, any other read has waited behind this one.
        self.check(now)
        if error is not None:
            self.fail(f"a read failed: {error}")
        return PrefillRequest(read=ChunkRead(pool=chunk.pool, end_token=chunk.end))
