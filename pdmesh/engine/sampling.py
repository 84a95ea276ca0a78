"""How a request's tokens are chosen, checked wherever it comes from."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from pdmesh.errors import invalid
from pdmesh.v1 import sampling_pb2

MAX_LOGPROBS = 20
MAX_BIASES = 4096
MAX_GRAMMAR_CHARACTERS = 256 << 10
RANGES = {
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}


@dataclass(frozen=True)
class Sampling:
    """See the Sampling message."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    logprobs: int | None = None
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    grammar: str = ""
    score_prompt: bool = False
    answer_start: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise invalid("temperature", f"must be 0 or more, and is {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise invalid("top_p", f"must be above 0 and at most 1, and is {self.top_p}")
        if self.logprobs is not None and not 0 <= self.logprobs <= MAX_LOGPROBS:
            raise invalid("logprobs", f"must be from 0 to {MAX_LOGPROBS}, and is {self.logprobs}")
        for name, (low, high) in RANGES.items():
            if not low <= (value := getattr(self, name)) <= high:
                raise invalid(name, f"must be from {low} to {high}, and is {value}")
        if len(self.logit_bias) > MAX_BIASES:
            raise invalid("logit_bias", f"may have at most {MAX_BIASES} entries")
        if not all(-100 <= bias <= 100 for bias in self.logit_bias.values()):
            raise invalid("logit_bias", "each value must be from -100 to 100")
        if len(self.grammar) > MAX_GRAMMAR_CHARACTERS:
            raise invalid("grammar", f"may have at most {MAX_GRAMMAR_CHARACTERS} characters")

    @property
    def needs_history(self) -> bool:
        """Whether a draw depends on the tokens before it, other than through the logits."""
        has_penalty = self.presence_penalty or self.frequency_penalty
        return bool(has_penalty or self.repetition_penalty != 1 or self.grammar)

    def to_proto(self) -> sampling_pb2.Sampling:
        return sampling_pb2.Sampling(**vars(self))

    @classmethod
    def from_proto(cls, message: sampling_pb2.Sampling) -> Self:
        given: dict[str, Any] = {
            descriptor.name: value for descriptor, value in message.ListFields()
        }
        given["logit_bias"] = dict(message.logit_bias)
        return cls(**given)
