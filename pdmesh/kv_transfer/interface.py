"""What a handoff needs from the engine on each side."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from pdmesh.kv.spans import PageTable
from pdmesh.kv_transfer.plan.pool_plan import Chunk, HeadRoute, PoolPlan
from pdmesh.kv_transfer.plan.transfer_plan import TransferPlan
from pdmesh.v1.sampling_pb2 import Token
from pdmesh.v1.transport_pb2 import TransportEndpoint


class TransferRank(Protocol):
    """The calls that a handoff makes on one rank. `TransferAgent` says what each does.

    A call starts at once, and cancelling its future doesn't stop it.
    """

    def endpoint(self, transport: str) -> asyncio.Future[TransportEndpoint]: ...

    def warm_up_packing(self, plan: TransferPlan) -> asyncio.Future[None]: ...

    def prepare(self, pool_plan: PoolPlan, chunk: Chunk) -> asyncio.Future[dict[HeadRoute, int]]:
        """These calls run in order, so an abandoned one can't overwrite a later one's staging."""

    def connect(
        self,
        connection_id: str,
        plan: TransferPlan,
        endpoints: Sequence[TransportEndpoint],
        timeout_s: float,
    ) -> asyncio.Future[None]: ...

    def test_links(self, connection_id: str, timeout_s: float) -> asyncio.Future[None]: ...

    def disconnect(self, connection_id: str) -> asyncio.Future[None]: ...

    def fetch(self, connection_id: str, pool_plan: PoolPlan, chunk: Chunk) -> asyncio.Future[int]:
        """The future ends only when no more of the chunk's bytes can land."""

    def time_reads(
        self, connection_id: str, offset: int, num_bytes: int, count: int
    ) -> asyncio.Future[float]: ...

    def prefault(self, pool: int, start_page: int, end_page: int) -> asyncio.Future[None]: ...


class PrefillProgress(NamedTuple):
    num_computed: int
    """The KV of this many of the prompt's tokens is in its pages."""
    first_token: Token | None
    """The answer's first token, which comes with the prompt's last chunk."""


class Source(Protocol):
    """A prompt that a prefill worker is computing. Its pages are held until the handoff ends."""

    @property
    def pages(self) -> PageTable:
        """The table may grow, in place, as the prompt is computed."""

    @property
    def num_cached(self) -> int:
        """The number of tokens that were found in the prefix cache."""

    async def progress(self) -> PrefillProgress:
        """Waits for the prompt's next step to end."""


class Destination(Protocol):
    """The pages that a decode worker has reserved for a prompt."""

    @property
    def pages(self) -> PageTable: ...

    @property
    def from_tokens(self) -> Sequence[int]:
        """For each pool, the first token whose KV the decode worker lacks."""

    def quarantine(self, pool: int, pages: list[int], read: asyncio.Future[Any]) -> None:
        """Ends the request, and gives these pages to nobody until `read` has ended."""


@dataclass
class TransferStats:
    """A worker's totals over all of its handoffs."""

    bytes_received: int = 0
    handoffs_failed: int = 0
