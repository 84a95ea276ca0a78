"""A request as a role gives it to an engine."""

import enum
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from pdmesh.sampling.params import SamplingParams

_ARRIVALS = itertools.count()
_RESUMED_HEAD_START = 2**62
"""No worker sees this many requests, so every resumed request sorts before every new one."""


def next_arrival(is_resumed: bool = False) -> int:
    """Returns a unique age. A request that is already streaming counts as older than all others."""
    arrival = next(_ARRIVALS)
    return arrival - _RESUMED_HEAD_START if is_resumed else arrival


class RequestKind(enum.Enum):
    """Which worker computes a request's prompt, and which one decodes it."""

    LOCAL = enum.auto()
    """This worker does both."""
    RECEIVED = enum.auto()
    """A prefill worker computes the prompt, and this worker decodes."""
    SENT = enum.auto()
    """This worker computes the prompt, and holds its pages for a decode worker to read."""


@dataclass(frozen=True)
class EngineRequest:
    token_ids: list[int]
    """The prompt. For a request that is resumed, it ends with the answer so far."""
    sampling: SamplingParams
    max_new_tokens: int
    kind: RequestKind = RequestKind.LOCAL
    stop_token_ids: frozenset[int] = frozenset()
    cache_salt: str = ""
    request_id: str = ""
    arrival: int = field(default_factory=next_arrival)
    """It orders requests by age. A request keeps it when it comes back after a retraction."""
    priority: int = 0
    """It orders the requests of one tenant, lowest first."""
    tenant: str = ""
    """It stands for the client's API key. Tenants get equal shares of a busy replica."""
    is_resumed: bool = False
    """Whether it was admitted before, here or elsewhere. A full queue never refuses it."""
    is_paced: bool = False
    """Whether its prompt is computed in slices that keep the running requests' ITL on target."""
    skips_prompt: bool = False
    """For the fake transport: decoding starts from whatever the pages hold."""
    peer: str = ""
    """For a SENT request, the decode worker whose quota its pages count against."""
    from_tokens: Sequence[int] = ()
    """For a SENT request, the first token of each pool that the decode worker wants."""
