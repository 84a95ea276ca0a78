"""Which workers can serve, and which should serve the next request."""

import asyncio
import heapq
import logging
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from pdmesh.config.settings import GatewaySettings
from pdmesh.errors import Code, RequestError
from pdmesh.rpc.roster import Contact
from pdmesh.v1.decode_pb2 import LocalPrefill, PrefillChoice
from pdmesh.v1.worker_pb2 import WORKER_STATE_DRAINING, ModelFingerprint, WorkerRecord

from .cache_index import CacheIndex, Prompt
from .members import Member, Seat
from .policies import POLICIES

log = logging.getLogger(__name__)

MAX_PREFILL_CHOICES = 3

_Rank = tuple[int, float, int, int, Seat]
"""Doubts about it, its cost, its last turn and its age. The least is the best."""


@dataclass
class History:
    """What has happened to a request, as far as routing it again depends on that."""

    answer: list[int] = field(default_factory=list)
    fingerprint: ModelFingerprint | None = None
    """Of the model that began the answer. No other may continue it."""
    tried: set[str] = field(default_factory=set)
    """Incarnations that it would rather not meet again."""


class Route:
    """The chosen replicas, which are charged with the request within a `with` block."""

    def __init__(self, decode: Seat, prefills: dict[Seat, int]) -> None:
        """`prefills` has the tokens that each lacks, best first."""
        self.decode = decode
        self.prefills = list(prefills)
        self.choices = [
            PrefillChoice(
                incarnation=seat.member.incarnation,
                replica=seat.replica,
                backlog_tokens=seat.load,
                uncached_tokens=uncached_tokens,
            )
            for seat, uncached_tokens in prefills.items()
        ]
        self._prompt_tokens = 0
        """Those still charged to the first prefill worker."""

    def __enter__(self) -> Self:
        self.decode.sent += 1
        self.decode.take_turn()
        for prefill in self.prefills[:1]:
            self._prompt_tokens = self.choices[0].uncached_tokens
            prefill.sent += self._prompt_tokens
            prefill.take_turn()
        return self

    def __exit__(self, *_: object) -> None:
        self.prompt_done()
        self.decode.sent -= 1

    def prompt_done(self) -> None:
        if self._prompt_tokens:
            self.prefills[0].sent -= self._prompt_tokens
            self._prompt_tokens = 0


class _View:
    """The usable workers. It is made again when one changes in more than its load."""

    def __init__(self, members: Collection[Member]) -> None:
        decodes = [member for member in members if member.is_decode and not member.obstacle]
        # Fake ones serve only where no other has joined, ready or not.
        real = [member for member in decodes if not member.is_fake]
        self.decodes = [member for member in real or decodes if member.is_usable]
        self.prefills = {m.incarnation for m in members if m.is_usable and not m.is_decode}
        self.shortest_prefill = min(
            (m.context_length for m in members if m.incarnation in self.prefills), default=0
        )
        self.places = sum(member.record.info.max_running_requests for member in self.decodes)
        self.context_length = max((member.context_length for member in self.decodes), default=0)


class Router:
    def __init__(self, settings: GatewaySettings, tokenizer_digest: str) -> None:
        self._settings = settings
        self._tokenizer_digest = tokenizer_digest
        self._all_joined = False
        self._draining: set[str] = set()
        self.has_draining = asyncio.Event()
        mode = (
            "UNSPECIFIED" if settings.local_prefill == "never" else settings.local_prefill.upper()
        )
        self.local_prefill = LocalPrefill.Value(f"LOCAL_PREFILL_{mode}")
        self.members: dict[str, Member] = {}
        self.caches = CacheIndex()
        self.changed = asyncio.Event()

    @cached_property
    def _view(self) -> _View:
        return _View(self.members.values())

    def on_member(self, incarnation: str, contact: Contact | None) -> None:
        if contact is None:
            if watch := self.members.pop(incarnation).watch:
                watch.cancel()
            self._draining.discard(incarnation)
        else:
            record = contact.record
            if (member := self.members.get(incarnation)) is None:
                member = self.members[incarnation] = Member.of(incarnation, contact)
            if record.status.state == WORKER_STATE_DRAINING and member.draining_since is None:
                member.draining_since = time.monotonic()
                self._draining.add(incarnation)
            if not member.obstacle and (obstacle := self._obstacle(record)):
                member.obstacle = f"{record.info.id} {obstacle}"
                log.warning("not routing to %s", f"{record.info.id}: it {obstacle}")
            if not member.refresh():
                return
        vars(self).pop("_view", None)
        self._all_joined = self._all_joined or not self._yet_to_join()
        (self.has_draining.set if self._draining else self.has_draining.clear)()
        self.changed.set()

    def watch_caches(self) -> None:
        """Starts following the caches of new workers, if any choice depends on them."""
        settings = self._settings
        if settings.routing_policy == "cache_aware" or settings.local_prefill == "auto":
            for member in self.members.values():
                if member.is_usable and not member.watch:
                    member.watch = asyncio.create_task(self.caches.watch(member))

    def _obstacle(self, record: WorkerRecord) -> str:
        info, name = record.info, self._settings.model_name
        if info.served_model_name != name:
            return f"serves {info.served_model_name}, not {name}; see --served-model-name"
        if info.fingerprint.tokenizer not in ("", self._tokenizer_digest):
            return (
                f"has tokenizer {info.fingerprint.tokenizer}, not {self._tokenizer_digest}; "
                "give the gateway the same --model"
            )
        return ""

    def _needs_no_prefill(self, decode: Member) -> bool:
        return bool(self.local_prefill) or decode.is_fake

    def _yet_to_join(self) -> str:
        """A worker has joined when it is paired, so that a refusal comes before readiness."""
        partners = [decode.agreed & self._view.prefills for decode in self._view.decodes]
        prefills = len(frozenset[str]().union(*partners))
        decodes = sum(bool(group) or not self._settings.expect_prefill for group in partners)
        expected = self._settings.expect_prefill, self._settings.expect_decode
        if prefills >= expected[0] and decodes >= expected[1]:
            return ""
        return f"{prefills} of {expected[0]} prefill and {decodes} of {expected[1]} decode workers"

    def _serving(self) -> list[Member]:
        """The decode workers that can take a request."""
        view = self._view
        if not view.decodes:
            obstacles = [m.obstacle for m in self.members.values() if m.is_decode and m.obstacle]
            reasons = ["no decode worker is available", *obstacles[:1]]
            raise RequestError(Code.UNAVAILABLE, ": ".join(reasons))
        if self.local_prefill:
            return view.decodes
        serving = [m for m in view.decodes if m.is_fake or not m.agreed.isdisjoint(view.prefills)]
        if not serving:
            reason = "no prefill worker is available, and gateway.local_prefill is never"
            raise RequestError(Code.UNAVAILABLE, reason)
        return serving

    def why_not_ready(self) -> str | None:
        if not self._all_joined and (joined := self._yet_to_join()):
            return f"{joined} have joined"
        try:
            self._serving()
        except RequestError as error:
            return str(error)
        return None

    def may_recover(self, history: History) -> bool:
        """Whether workers that could serve it are still there, if only starting or silent."""

        def could_serve(member: Member) -> bool:
            model = member.record.info.fingerprint
            is_same = history.fingerprint in (None, model) or not model.weights
            return is_same and not member.obstacle and member.draining_since is None

        hopes = list(filter(could_serve, self.members.values()))
        has_prefill = not all(member.is_decode for member in hopes)
        return any(m.is_decode and (has_prefill or self._needs_no_prefill(m)) for m in hopes)

    def places(self) -> int:
        """Requests that the decode workers can run at once."""
        return self._view.places

    def context_length(self) -> int:
        return self._view.context_length

    def route(
        self, prompt: Prompt, answer_tokens: int, history: History | None = None
    ) -> Route | None:
        """None if it fits no worker. `prompt` includes the answer so far."""
        history, length, members = history or History(), len(prompt.token_ids), self.members
        decodes, fitting = self._serving(), self._view.prefills
        if history.fingerprint is not None:
            decodes = [m for m in decodes if m.record.info.fingerprint == history.fingerprint]
        if not decodes:
            raise RequestError(Code.UNAVAILABLE, "no decode worker with the same weights is left")
        # If only its answer makes it too long for them, the decode worker computes it.
        if (asked := length - len(history.answer)) > self._view.shortest_prefill:
            fitting = {key for key in fitting if members[key].context_length >= asked}
        decodes = [member for member in decodes if member.context_length >= length + answer_tokens]
        alone = {member for member in decodes if member.agreed.isdisjoint(fitting)}
        decodes = [m for m in decodes if m not in alone or self._needs_no_prefill(m)]
        if not decodes:
            return None
        cached, now, tried = self.caches.cached_tokens(prompt), time.monotonic(), history.tried

        def ranks(candidates: Iterable[Member], is_decode: bool) -> list[_Rank]:
            """It runs for every replica, so it calls nothing."""
            per_load, per_token = POLICIES[self._settings.routing_policy](is_decode, length)
            return [
                (
                    4 * (member.incarnation in tried)
                    + 2 * (member.breaker.open_until > now)
                    + (member in alone),
                    per_load * (seat.sent if seat.sent > seat.reported else seat.reported)
                    - per_token * (cached[seat] if seat in cached else 0),  # noqa: SIM401
                    seat.last_turn,
                    seat.order,
                    seat,
                )
                for member in candidates
                for seat in member.seats
            ]

        decode = min(ranks(decodes, True))[-1]
        partners = ranks(map(members.__getitem__, decode.member.agreed & fitting), False)
        heapq.heapify(partners)
        best: dict[Member, Seat] = {}
        while partners and len(best) < MAX_PREFILL_CHOICES:
            seat = heapq.heappop(partners)[-1]
            best.setdefault(seat.member, seat)
        return Route(decode, {seat: length - cached.get(seat, 0) for seat in best.values()})
