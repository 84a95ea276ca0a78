"""Lets the choices of one request share their prompt's prefill, transfer and scores.

The first choice that is routed to a decode replica *leads*. The others wait until the prompt's KV
is on that replica, and then go to the same prefill and decode replicas, whose prefix caches have
all of it but the last page. Each choice remains a request of its own, with its own first token and
failover, so this works with any engine and changes no token.
"""

import asyncio
from collections.abc import Sequence

from pdmesh.v1.decode_pb2 import DecodeGenerateRequest
from pdmesh.v1.inference_pb2 import GenerateResponse
from pdmesh.v1.sampling_pb2 import Token
from pdmesh.v1.worker_pb2 import ModelFingerprint

from ..routing.decision import RoutingDecision
from ..routing.prefix_index import TokenizedPrompt
from ..routing.workers import Replica

MIN_SHARED_TOKENS = 64
"""Computing a shorter prompt for each choice takes less time than waiting for a leader."""
MAX_STARTING = 4
"""At most this many choices start at once, since a worker must read the whole prompt for each."""
SCORES_PER_SLICE = 256
"""Copying this many tokens with all their logprobs holds the event loop for a millisecond."""


class SharedPrompt:
    """A choice calls `wait_for_turn`, is routed, and then calls `on_start` and `on_started`."""

    def __init__(self, token_ids: Sequence[int], cache_salt: str = "") -> None:
        self.token_ids = token_ids
        self.tokenized = TokenizedPrompt(token_ids, cache_salt)
        self.message = DecodeGenerateRequest(token_ids=token_ids, cache_salt=cache_salt)
        """The prompt's part of each request. Merging it is far quicker than converting a list."""
        self.holders: set[Replica] = set()
        """The replicas whose prefix caches have had the prompt."""
        self.was_sent = False
        """Whether any choice has gone to a worker."""
        self.has_answer = False
        """Whether any choice has a token, so that the client can no longer be turned away."""
        self.scores = b""
        """The prompt's logprobs as a serialized output, once `scored_by` is set."""
        self.scored_by: ModelFingerprint | None = None
        self._reached: set[Replica] = set()
        self._starting: dict[object, bool] = {}
        """For each choice that is starting, whether it leads."""
        self._has_changed = asyncio.Event()

    def __len__(self) -> int:
        return len(self.token_ids)

    async def wait_for_turn(self) -> None:
        while len(self._starting) >= MAX_STARTING or any(self._starting.values()):
            await self._has_changed.wait()

    def on_start(self, choice: object, decision: RoutingDecision, scores_prompt: bool) -> None:
        self.was_sent = True
        replicas = [decision.decode, *decision.prefills[:1]]
        is_worth_sharing = len(self) >= MIN_SHARED_TOKENS and any(map(self._caches, replicas))
        is_first_there = decision.decode not in self._reached
        self._starting[choice] = scores_prompt or (is_worth_sharing and is_first_there)

    def on_started(self, choice: object) -> None:
        """The choice's KV has reached its decode replica, or its attempt has ended."""
        if self._starting.pop(choice, None) is not None:
            self._has_changed.set()
            self._has_changed.clear()

    def on_reached(self, replica: Replica) -> None:
        """The replica has computed or received the prompt's KV."""
        self._reached.add(replica)
        if len(self) >= MIN_SHARED_TOKENS and self._caches(replica):
            self.holders.add(replica)

    async def keep_scores(self, first_token: Token, model: ModelFingerprint) -> None:
        """Takes the scores off the leader's first token, a few at a time."""
        tokens = first_token.prompt
        parts = []
        for start in range(0, len(tokens), SCORES_PER_SLICE):
            part = GenerateResponse(prompt=tokens[start : start + SCORES_PER_SLICE])
            parts.append(part.SerializeToString())
            await asyncio.sleep(0)
        first_token.ClearField("prompt")
        self.scores = b"".join(parts)
        self.scored_by = model

    def _caches(self, replica: Replica) -> bool:
        worker = replica.worker
        return not worker.info.has_no_prefix_cache and len(self) > worker.page_size
