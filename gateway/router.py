"""Which workers can serve, and which should serve the next request."""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from typing import Self

from pdmesh.config.settings import GatewaySettings
from pdmesh.errors import Code, RequestError
from pdmesh.handoff.pairings import is_fake
from pdmesh.rpc.roster import Contact
from pdmesh.v1.decode_pb2 import LocalPrefill, PrefillChoice
from pdmesh.v1.worker_pb2 import WORKER_STATE_DRAINING, ModelFingerprint, WorkerRecord

from .members import Member, Prompt, Target
from .policies import POLICIES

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


@dataclass
class Route:
    """The chosen replicas, which are charged with the request within a `with` block."""

    decode: Target
    prefills: list[Target]
    """Best first."""
    prompt_tokens: int = 0
    """Those still charged to the first prefill worker."""

    def __post_init__(self) -> None:
        self.choices = [
            PrefillChoice(
                incarnation=target.member.record.info.incarnation,
                replica=target.replica,
                backlog_tokens=target.load,
                uncached_tokens=target.uncached_tokens,
            )
            for target in self.prefills
        ]

    def __enter__(self) -> Self:
        self.decode.charge(1)
        self.decode.take_turn()
        for prefill in self.prefills[:1]:
            self.prompt_tokens = prefill.uncached_tokens
            prefill.charge(self.prompt_tokens)
            prefill.take_turn()
        return self

    def __exit__(self, *_: object) -> None:
        self.prompt_done()
        self.decode.charge(-1)

    def prompt_done(self) -> None:
        if self.prompt_tokens:
            self.prefills[0].charge(-self.prompt_tokens)
        self.prompt_tokens = 0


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
        self.changed = asyncio.Event()

    def on_member(self, incarnation: str, contact: Contact | None) -> None:
        if contact is None:
            if watch := self.members.pop(incarnation).watch:
                watch.cancel()
            self._draining.discard(incarnation)
        else:
            record = contact.record
            if (member := self.members.get(incarnation)) is None:
                member = self.members[incarnation] = Member(contact)
            if record.status.state == WORKER_STATE_DRAINING and member.draining_since is None:
                member.draining_since = time.monotonic()
                self._draining.add(incarnation)
            if not member.obstacle and (obstacle := self._obstacle(record)):
                member.obstacle = f"{record.info.id} {obstacle}"
                log.warning("not routing to %s", f"{record.info.id}: it {obstacle}")
            self._all_joined = self._all_joined or not self._yet_to_join()
        (self.has_draining.set if self._draining else self.has_draining.clear)()
        self.changed.set()

    def watch_caches(self) -> None:
        """Starts following the caches of new workers, if any choice depends on them."""
        settings = self._settings
        if settings.routing_policy == "cache_aware" or settings.local_prefill == "auto":
            for member in self.members.values():
                if member.is_usable and not member.watch:
                    member.watch = asyncio.create_task(member.watch_cache())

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

    def _decodes(self) -> list[Member]:
        """Fake ones serve only where no other has joined, ready or not."""
        decodes = [m for m in self.members.values() if m.is_decode and not m.obstacle]
        real = [member for member in decodes if not is_fake(member.record.info)]
        return [member for member in real or decodes if member.is_usable]

    def _needs_no_prefill(self, decode: Member) -> bool:
        return bool(self.local_prefill) or is_fake(decode.record.info)

    def _partners(self, decode: Member) -> list[Member]:
        agreed = (
            p.prefill_incarnation
            for p in decode.record.status.pairings
            if p.transport and not p.error
        )
        return [m for key in agreed if (m := self.members.get(key)) is not None and m.is_usable]

    def _yet_to_join(self) -> str:
        """A worker has joined when it is paired, so that a refusal comes before readiness."""
        partners = [self._partners(decode) for decode in self._decodes()]
        prefills = len({prefill for group in partners for prefill in group})
        decodes = sum(bool(group) or not self._settings.expect_prefill for group in partners)
        expected = self._settings.expect_prefill, self._settings.expect_decode
        if prefills >= expected[0] and decodes >= expected[1]:
            return ""
        return f"{prefills} of {expected[0]} prefill and {decodes} of {expected[1]} decode workers"

    def _serving(self) -> list[tuple[Member, list[Member]]]:
        """Each decode worker that can take a request, with its prefill workers."""
        decodes = self._decodes()
        if not decodes:
            obstacles = [m.obstacle for m in self.members.values() if m.is_decode and m.obstacle]
            reasons = ["no decode worker is available", *obstacles[:1]]
            raise RequestError(Code.UNAVAILABLE, ": ".join(reasons))
        options = [(decode, self._partners(decode)) for decode in decodes]
        options = [option for option in options if option[1] or self._needs_no_prefill(option[0])]
        if not options:
            reason = "no prefill worker is available, and gateway.local_prefill is never"
            raise RequestError(Code.UNAVAILABLE, reason)
        return options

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
        return sum(decode.record.info.max_running_requests for decode in self._decodes())

    def context_length(self) -> int:
        return max((decode.record.info.context_length for decode in self._decodes()), default=0)

    def route(
        self, prompt: Prompt, answer_tokens: int, history: History | None = None
    ) -> Route | None:
        """None if it fits no worker. `prompt` includes the answer so far."""
        history, now = history or History(), time.monotonic()
        length, cost = len(prompt.token_ids), POLICIES[self._settings.routing_policy]

        def rank(target: Target) -> tuple[float, int]:
            return cost(target, prompt), target.last_turn

        def doubts(target: Target) -> tuple[bool, bool]:
            member = target.member
            was_tried = member.record.info.incarnation in history.tried
            return was_tried, bool(member.breaker.pause_left_s(now))

        def best_replica(member: Member) -> Target:
            return min(Target.each_of(member, prompt), key=rank)

        serving, options = self._serving(), []
        serving = [
            x for x in serving if history.fingerprint in (None, x[0].record.info.fingerprint)
        ]
        if not serving:
            raise RequestError(Code.UNAVAILABLE, "no decode worker with the same weights is left")
        for member, partners in serving:
            # If only its answer makes it too long for them, the decode worker computes it.
            asked = length - len(history.answer)
            fitting = [p for p in partners if p.record.info.context_length >= asked]
            fits = member.record.info.context_length >= length + answer_tokens
            if fits and (fitting or self._needs_no_prefill(member)):
                options.append((best_replica(member), fitting))
        if not options:
            return None
        decode, fitting = min(options, key=lambda x: (doubts(x[0]), not x[1], rank(x[0])))
        prefills = sorted(map(best_replica, fitting), key=lambda x: (doubts(x), rank(x)))
        return Route(decode, prefills[:MAX_PREFILL_CHOICES])
