"""Which workers can serve, and which should serve the next request."""

import asyncio
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from pdmesh.config.settings import GatewaySettings
from pdmesh.errors import Code, RequestError
from pdmesh.rpc.roster import Contact
from pdmesh.v1.decode_pb2 import LocalPrefill, PrefillChoice
from pdmesh.v1.worker_pb2 import WORKER_STATE_DRAINING, ModelFingerprint, WorkerRecord

from .cache_index import CacheIndex, Prompt
from .fleet import Fleet
from .members import Member, Seat
from .policies import POLICIES
from .seats import Numbers, SeatTable

log = logging.getLogger(__name__)

MAX_PREFILL_CHOICES = 3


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
        self.decode.charge(1)
        self.decode.table.take_turn(self.decode.row)
        for prefill in self.prefills[:1]:
            self._prompt_tokens = self.choices[0].uncached_tokens
            prefill.charge(self._prompt_tokens)
            prefill.table.take_turn(prefill.row)
        return self

    def __exit__(self, *_: object) -> None:
        self.prompt_done()
        self.decode.charge(-1)

    def prompt_done(self) -> None:
        if self._prompt_tokens:
            self.prefills[0].charge(-self._prompt_tokens)
            self._prompt_tokens = 0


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
        self._table = SeatTable()
        self.caches = CacheIndex(self._table)
        self.changed = asyncio.Event()

    @cached_property
    def _fleet(self) -> Fleet:
        return Fleet(self.members.values())

    def on_member(self, incarnation: str, contact: Contact | None) -> None:
        if contact is None:
            if watch := self.members.pop(incarnation).watch:
                watch.cancel()
            self._draining.discard(incarnation)
        else:
            record = contact.record
            if (member := self.members.get(incarnation)) is None:
                member = self.members[incarnation] = Member.of(incarnation, contact, self._table)
            if record.status.state == WORKER_STATE_DRAINING and member.draining_since is None:
                member.draining_since = time.monotonic()
                self._draining.add(incarnation)
            if not member.obstacle and (obstacle := self._obstacle(record)):
                member.obstacle = f"{record.info.id} {obstacle}"
                log.warning("not routing to %s", f"{record.info.id}: it {obstacle}")
            if not member.refresh():
                return
        vars(self).pop("_fleet", None)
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
        partners = [decode.agreed & self._fleet.prefills.keys() for decode in self._fleet.decodes]
        prefills = len(frozenset[str]().union(*partners))
        decodes = sum(bool(group) or not self._settings.expect_prefill for group in partners)
        expected = self._settings.expect_prefill, self._settings.expect_decode
        if prefills >= expected[0] and decodes >= expected[1]:
            return ""
        return f"{prefills} of {expected[0]} prefill and {decodes} of {expected[1]} decode workers"

    def _check_serving(self) -> None:
        if not self._fleet.decodes:
            obstacles = [m.obstacle for m in self.members.values() if m.is_decode and m.obstacle]
            reasons = ["no decode worker is available", *obstacles[:1]]
            raise RequestError(Code.UNAVAILABLE, ": ".join(reasons))
        if not (self.local_prefill or self._fleet.can_hand_off):
            reason = "no prefill worker is available, and gateway.local_prefill is never"
            raise RequestError(Code.UNAVAILABLE, reason)

    def why_not_ready(self) -> str | None:
        if not self._all_joined and (joined := self._yet_to_join()):
            return f"{joined} have joined"
        try:
            self._check_serving()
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
        return self._fleet.places

    def context_length(self) -> int:
        return self._fleet.context_length

    def route(
        self, prompt: Prompt, answer_tokens: int, history: History | None = None
    ) -> Route | None:
        """None if it fits no worker. `prompt` includes the answer so far."""
        self._check_serving()
        history, length, fleet = history or History(), len(prompt.token_ids), self._fleet
        # If only its answer makes it too long for prefill, the decode worker computes it.
        asked = length - len(history.answer)
        alone, fit = fleet.alone(asked), fleet.contexts[fleet.rows] >= length + answer_tokens
        if history.fingerprint is not None:
            same = fleet.like(history.fingerprint)
            if not (
                same if self.local_prefill else same & (fleet.are_fake | ~fleet.alone(0))
            ).any():
                raise RequestError(
                    Code.UNAVAILABLE, "no decode worker with the same weights is left"
                )
            fit &= same
        if not self.local_prefill:
            fit &= fleet.are_fake | ~alone
        if not len(rows := fleet.rows[fit]):
            return None
        table, cached = self._table, self.caches.cached_tokens(prompt)
        loads, doubts = (
            np.maximum(table.sent, table.reported),
            2 * (table.avoid_until > time.monotonic()),
        )
        for member in filter(None, map(self.members.get, history.tried)):
            doubts[[seat.row for seat in member.seats]] += 4
        doubts[fleet.rows] += alone

        def ranked(rows: Numbers, is_decode: bool) -> Iterator[Seat]:
            """By doubts, then by cost, and of equals the longest unused first."""
            per_load, per_token = POLICIES[self._settings.routing_policy](is_decode, length)
            costs = per_load * loads[rows] - per_token * cached[rows]
            order = np.lexsort((table.last_turn[rows], costs, doubts[rows]))
            return (fleet.seats[rows[place]] for place in order)

        decode = next(ranked(rows, True))
        best: dict[Member, Seat] = {}
        for seat in ranked(fleet.partners(decode.member, asked), False):
            best.setdefault(seat.member, seat)
            if len(best) == MAX_PREFILL_CHOICES:
                break
        return Route(decode, {seat: length - int(cached[seat.row]) for seat in best.values()})
