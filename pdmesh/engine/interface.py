"""What a worker needs of an engine. The worker's server and roles know engines by nothing else.

An engine loads a model as one or more replicas. A role admits each request to a replica, which
reserves its pages, and then follows the request's progress:

    prefill role   admit ─▶ progress, chunk by chunk ─▶ release, once the pages have been read
    decode role    admit ─▶ a handoff fills the pages ─▶ resume ─▶ progress ─▶ release
    local prefill  admit ─▶ progress ─▶ release

Everything here is called on the event loop, and must not block it, not even to hash a prompt.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol

from pdmesh.config.settings import WorkerSettings
from pdmesh.engine.request import EngineRequest
from pdmesh.engine.work import WorkMeter
from pdmesh.kv.geometry import Geometry
from pdmesh.kv.spans import PageTable
from pdmesh.kv_transfer.replica import TransferReplica
from pdmesh.kv_transfer.transport.base import TransportConfig
from pdmesh.rpc.node_server import OtherNode
from pdmesh.v1.sampling_pb2 import FinishReason, Token
from pdmesh.v1.worker_pb2 import Feature, ModelFingerprint, PoolUse, RequestStatus


@dataclass(slots=True)
class Progress:
    """What one step did for one request."""

    start: int
    end: int
    """The step computed the KV of the tokens from `start` to `end`, draft tokens aside."""
    is_prompt: bool
    num_draft_tokens: int
    """The draft tokens that the step verified. All but the last of `tokens` were among them."""
    tokens: list[Token]
    finish_reason: FinishReason.ValueType
    started_ns: int
    ended_ns: int


class RetractedError(Exception):
    """The request has lost its pages. It should be admitted again, with its answer so far."""


class AdmittedRequest(Protocol):
    """A request that holds pages. A RECEIVED one is also the `Destination` of its handoff."""

    @property
    def pages(self) -> PageTable:
        """The table grows, in place, as tokens are computed."""

    @property
    def num_cached(self) -> int:
        """The prompt tokens that it needn't compute, since they hit the prefix cache."""

    async def progress(self) -> Progress:
        """Waits for its next step. Raises RetractedError, or RequestError if it has failed."""

    # The rest is for a RECEIVED request, in the order of use.

    @property
    def from_tokens(self) -> Sequence[int]:
        """For each pool, the first token that the handoff must bring."""

    def add_first_token(self, token_id: int) -> FinishReason.ValueType:
        """Takes the token that the prefill worker sampled, and says whether the answer ends."""

    def resume(self) -> None:
        """Starts decoding. The handoff is confirmed, so its pages may enter the prefix cache."""

    async def wait_until_running(self) -> None:
        """Returns once its first step is under way, or no other step is in its way."""

    def quarantine(self, pool: int, pages: list[int], read: asyncio.Future[Any]) -> None:
        """Ends the request, and gives these pages to nobody until `read` has ended."""


@dataclass
class EngineCounters:
    """A replica's totals since it started."""

    prompt_tokens_computed: int = 0
    prompt_tokens_cached: int = 0
    requests_retracted: int = 0
    draft_tokens_verified: int = 0
    draft_tokens_accepted: int = 0
    work: WorkMeter = field(default_factory=WorkMeter, compare=False)
    """Every step changes this, so a change to it alone is no reason to report the counters."""


@dataclass(frozen=True)
class ReplicaStats:
    num_waiting: int
    peak_running: int
    pools: Sequence[PoolUse]
    counters: EngineCounters
    decode_occupancy: float
    """The share of its batch or of its KV pool, whichever is larger, that is used for decoding."""


class Replica(Protocol):
    """One data-parallel copy of the model, with its own queue and its own KV cache."""

    @property
    def transfer(self) -> TransferReplica:
        """Its ranks and its staging buffer, through which `kv_transfer` reaches its pages."""

    def admit(self, request: EngineRequest) -> AbstractAsyncContextManager[AdmittedRequest]:
        """Waits for pages, or raises RequestError. Leaving the block, in any way, releases them."""

    async def prepare_grammar(self, grammar: str) -> None:
        """Compiles the grammar, so that no step waits for that. Raises RequestError if it can't."""

    async def take_role(self, settings: WorkerSettings) -> None:
        """Schedules for the role that the settings are of. The replica has no request meanwhile.

        Whatever loading has fixed, such as the pools' sizes, stays as it is.
        """

    # Its load.

    @property
    def num_requests(self) -> int:
        """The requests that are admitted or waiting."""

    @property
    def is_decoding(self) -> bool:
        """Whether any request is past its prompt, and is generating tokens."""

    @property
    def prompt_tokens_pending(self) -> int:
        """The prompt tokens that it has yet to compute."""

    @property
    def prompt_tokens_accepted(self) -> int:
        """The uncached tokens of its unfinished prompts, including those computed by now."""

    @property
    def spare_share(self) -> float:
        """The share of its time that the running requests leave for paced prompts."""

    def stats(self) -> ReplicaStats: ...

    def list_requests(self) -> Iterable[RequestStatus]: ...

    # Its prefix cache.

    async def count_cached_tokens(self, request: EngineRequest) -> int:
        """Returns the prompt tokens that computing the request here could skip."""

    @property
    def cache_keys(self) -> Collection[bytes]:
        """The keys (see kv/keys.py) of the cached pages in its first pool."""

    def watch_cache(self, on_event: Callable[[bytes, bool], None]) -> None:
        """Has `on_event` told of each key that joins `cache_keys` (True) or leaves it (False)."""

    def flush_cache(self) -> int:
        """Empties the prefix cache, and returns the number of pages freed."""


@dataclass(frozen=True)
class LoadedModel:
    """What an engine offers once it has loaded its model."""

    fingerprint: ModelFingerprint
    vocab_size: int
    context_length: int
    max_running_requests: int
    """The limit over all the replicas."""
    geometries: Sequence[Geometry]
    """There is one for each rank of a replica."""
    transports: Sequence[str]
    """The transports that may work on every rank, best first."""
    replicas: Sequence[Replica]
    engine_version: str = ""
    """It is empty for the built-in engine."""
    missing_features: Collection[Feature.ValueType] = ()
    resolved_settings: Mapping[str, object] = field(default_factory=dict)
    """The values that the engine chose for settings that were left to it, by the setting's name."""
    has_foreign_layout: bool = False
    """Whether the pages are in an order of the engine's own, which only its ranks can read.

    The geometries' layout is then that of the staging buffer, through which all KV passes.
    """


@dataclass(frozen=True)
class EngineContext:
    """What a worker gives its engine."""

    transport_config: TransportConfig
    fallbacks: Counter[str]
    """The engine counts here, by kind, the fallbacks that any of its ranks takes."""
    on_load_change: Callable[[], None]
    """The engine calls this when a replica's load or its use of pages has changed."""
    other_nodes: Sequence[OtherNode] = ()
    """If the worker spans nodes, these run the rest of its ranks."""


class Engine(Protocol):
    @property
    def kernels(self) -> str:
        """The back end that computes, for the worker's record. Loading may refine the name."""

    async def start(self) -> None:
        """Starts the engine's other processes, if it has any.

        The worker makes no gRPC call until this returns. A child that is forked while gRPC's
        threads are active can crash in gRPC's fork handlers.
        """

    async def run(self, loaded: asyncio.Future[LoadedModel]) -> NoReturn:
        """Loads the model, sets `loaded`, and then computes until it is cancelled.

        An error, such as a rank's death, ends the worker.
        """


EngineFactory = Callable[[WorkerSettings, EngineContext], Engine]
"""It raises StartupError for settings that the engine can't honour."""
