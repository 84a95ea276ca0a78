"""What the router is told about a request's past, and what it decides for the next attempt."""

from dataclasses import dataclass, field
from typing import Self

from pdmesh.v1.decode_pb2 import LocalPrefill, PrefillChoice, Stage
from pdmesh.v1.worker_pb2 import ModelFingerprint

from .workers import Features, Replica, WorkerState


@dataclass
class RequestHistory:
    """What a request needs and what has happened to it, as far as its next attempt depends."""

    features: Features = frozenset()
    """Only workers that have all of these features may take any part of the request."""
    prompt_holders: set[Replica] = field(default_factory=set)
    """The replicas that have the prompt's KV for another choice. All the choices share this set."""
    answer_token_ids: list[int] = field(default_factory=list)
    fingerprint: ModelFingerprint | None = None
    """This identifies the model that began the answer. No other model may continue it."""
    tried: set[str] = field(default_factory=set)
    """The incarnations that the request has been sent to, which become its last choices."""
    sibling_was_sent: bool = False
    """Whether any choice of the same prompt has gone to a worker."""
    was_admitted: bool = False
    """A request that a worker has once admitted goes ahead of new ones."""
    num_failures: int = 0
    """Lost workers and failed handoffs both count against `max_retries`."""

    @property
    def is_under_way(self) -> bool:
        """Such a request waits for a worker to come back, where a new one is refused at once."""
        return bool(self.tried) or self.sibling_was_sent


class RoutingDecision:
    """The chosen replicas. Within a `with` block, the request counts towards their load."""

    def __init__(
        self,
        decode: Replica,
        uncached_tokens: dict[Replica, int],
        local_prefill: LocalPrefill.ValueType,
    ) -> None:
        """`uncached_tokens` has the prefill replicas, best first, with the tokens each lacks."""
        self.decode = decode
        self.decode_worker = decode.worker
        self.local_prefill = local_prefill
        self.prefills = list(uncached_tokens)
        self.prefill_choices = [
            PrefillChoice(
                incarnation=replica.worker.incarnation,
                replica=replica.index,
                backlog_tokens=replica.load,
                uncached_tokens=num_tokens,
            )
            for replica, num_tokens in uncached_tokens.items()
        ]
        self._charged_prompt_tokens = 0
        """These count towards the load of the best prefill replica until the first token."""

    def __enter__(self) -> Self:
        self.decode.add_load(1)
        self.decode.mark_chosen()
        if self.prefills:
            self._charged_prompt_tokens = self.prefill_choices[0].uncached_tokens
            self.prefills[0].add_load(self._charged_prompt_tokens)
            self.prefills[0].mark_chosen()
        return self

    def __exit__(self, *_: object) -> None:
        self.on_prompt_done()
        self.decode.add_load(-1)

    @property
    def awaited_prefill(self) -> WorkerState | None:
        """The prefill worker that is expected to compute the prompt, until the first token."""
        return self.prefills[0].worker if self._charged_prompt_tokens else None

    def prefill_that_ran(self, stage: Stage) -> Replica | None:
        """Returns the prefill replica that computed the prompt, if this stage says that one did."""
        if stage.name != "prefill":
            return None
        return next((each for each in self.prefills if each.worker.id == stage.worker), None)

    def on_prompt_done(self) -> None:
        if self._charged_prompt_tokens:
            self.prefills[0].add_load(-self._charged_prompt_tokens)
            self._charged_prompt_tokens = 0
