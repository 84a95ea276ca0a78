"""What a worker and vLLM's scheduler tell each other, beside vLLM's own requests and outputs.

A request is known by its *key*, which is unique to one try. vLLM withholds the blocks of a request
that a handoff may still reach, until the worker says `Resume` or `Release`.
"""

import hmac
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from pdmesh.engine.interface import EngineCounters
from pdmesh.engine.request import RequestKind
from pdmesh.sampling.params import SamplingParams
from pdmesh.v1.sampling_pb2 import Sampling

BlockIds = Sequence[Sequence[int]]
"""A request's blocks in each of vLLM's KV cache groups, in token order."""

TICKET_ARGUMENT = "pdmesh_ticket"
SAMPLING_ARGUMENT = "pdmesh_sampling"


def sampling_of(extra_args: Mapping[str, Any] | None) -> tuple[str, SamplingParams] | None:
    """Returns a request's key and parameters, if pdmesh's sampler is to choose its tokens.

    vLLM's own clients speak JSON, and so can't give bytes.
    """
    match (extra_args or {}).get(SAMPLING_ARGUMENT):
        case [str(key), bytes(sampling)]:
            return key, SamplingParams.from_proto(Sampling.FromString(sampling))
    return None


class Ticket(NamedTuple):
    """Marks a request as the worker's own. It travels in the request's sampling parameters."""

    key: str
    kind: RequestKind
    num_prompt_tokens: int
    """For a RECEIVED request, vLLM's prompt may also have a placeholder for the first token."""
    window_start: int = 0
    """For a SENT request, the first token that the decode worker wants of any window."""

    def sealed(self, secret: bytes) -> bytes:
        fields = [self.key, self.kind.name, self.num_prompt_tokens, self.window_start]
        return secret + json.dumps(fields).encode()

    @classmethod
    def opened(cls, extra_args: Mapping[str, Any] | None, secret: bytes) -> Self | None:
        """Returns None for a request of one of vLLM's own clients, which lack the secret."""
        sealed = (extra_args or {}).get(TICKET_ARGUMENT)
        if not (isinstance(sealed, bytes) and hmac.compare_digest(sealed[: len(secret)], secret)):
            return None
        key, kind, num_prompt_tokens, window_start = json.loads(sealed[len(secret) :])
        return cls(key, RequestKind[kind], num_prompt_tokens, window_start)


# From the worker to the scheduler.


class Wake(NamedTuple):
    """A request is on its way."""


class Resume(NamedTuple):
    """The handoff is confirmed, so vLLM may use and cache what it brought."""

    key: str
    first_token_id: int


class Mask(NamedTuple):
    """Answers a `NeedsMask` with the tokens that the request's grammar allows next."""

    key: str
    position: int
    bits: bytes
    is_quick: bool
    """Whether a step may wait for the next mask."""


class Release(NamedTuple):
    """No handoff will reach the request's blocks any more. Saying so twice does no harm."""

    key: str


class Flush(NamedTuple):
    """Empties the prefix cache."""


Command = Wake | Resume | Mask | Release | Flush


# From the scheduler to the worker.


class Hello(NamedTuple):
    secret: bytes
    num_blocks: int
    context_length: int


class Admitted(NamedTuple):
    key: str
    num_cached: int
    block_ids: BlockIds


class Computed(NamedTuple):
    """The KV of the prompt's tokens up to `end` is in the blocks."""

    key: str
    end: int
    block_ids: BlockIds
    started_ns: int
    ended_ns: int


class Running(NamedTuple):
    """A resumed request's first step is under way."""

    key: str


class Preempted(NamedTuple):
    """A RECEIVED or SENT request has lost its blocks, and won't run again."""

    key: str


class NeedsMask(NamedTuple):
    """A request with a grammar sits out steps until it has a `Mask` for this position."""

    key: str
    position: int
    new_tokens: list[int]
    """The tokens that follow the ticket's prompt."""


class NonFinite(NamedTuple):
    """The request's logits held NaN. Its blocks have left the prefix cache."""

    key: str


Event = Admitted | Computed | Running | Preempted | NeedsMask | NonFinite


@dataclass
class Report:
    """What has happened since the last report. One comes every second while vLLM has work."""

    events: list[Event] = field(default_factory=list)
    cache_changes: list[tuple[bytes, bool]] = field(default_factory=list)
    """The keys that joined (True) or left (False) the prefix cache."""
    blocks_in_use: int = 0
    blocks_cached: int = 0
    counters: EngineCounters = field(default_factory=EngineCounters)
