"""A request's sampling parameters. They are validated when made, wherever they come from."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from pdmesh.errors import invalid
from pdmesh.v1 import sampling_pb2

MAX_LOGPROBS = 20
MAX_BIASES = 4096
MAX_WITHHELD_TOKENS = 4096
MAX_GRAMMAR_CHARACTERS = 256 << 10
MAX_BIAS = 100


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise invalid(name, f"must be from {low} to {high}, and is {value}")


@dataclass(frozen=True)
class SamplingParams:
    """The Sampling message in sampling.proto describes each field."""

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
    min_tokens: int = 0
    withheld_token_ids: Sequence[int] = ()

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise invalid("temperature", f"must be 0 or more, and is {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise invalid("top_p", f"must be above 0 and at most 1, and is {self.top_p}")
        if self.logprobs is not None:
            _check_range("logprobs", self.logprobs, 0, MAX_LOGPROBS)
        _check_range("min_p", self.min_p, 0, 1)
        _check_range("presence_penalty", self.presence_penalty, -2, 2)
        _check_range("frequency_penalty", self.frequency_penalty, -2, 2)
        _check_range("repetition_penalty", self.repetition_penalty, 0.01, 100)
        if len(self.logit_bias) > MAX_BIASES:
            raise invalid("logit_bias", f"may have at most {MAX_BIASES} entries")
        if not all(-MAX_BIAS <= bias <= MAX_BIAS for bias in self.logit_bias.values()):
            raise invalid("logit_bias", f"each value must be from {-MAX_BIAS} to {MAX_BIAS}")
        if len(self.grammar) > MAX_GRAMMAR_CHARACTERS:
            raise invalid("grammar", f"may have at most {MAX_GRAMMAR_CHARACTERS} characters")
        if len(self.withheld_token_ids) > MAX_WITHHELD_TOKENS:
            raise invalid("withheld_token_ids", f"may have at most {MAX_WITHHELD_TOKENS} entries")

    @property
    def has_penalty(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def needs_history(self) -> bool:
        """Whether a draw depends on the tokens before it, other than through the logits."""
        return self.has_penalty or bool(self.grammar)

    def withheld_at(self, position: int) -> Sequence[int]:
        """Returns the tokens that `min_tokens` rules out at this position of the sequence."""
        return self.withheld_token_ids if position < self.answer_start + self.min_tokens else ()

    def to_proto(self) -> sampling_pb2.Sampling:
        return sampling_pb2.Sampling(**vars(self))

    @classmethod
    def from_proto(cls, message: sampling_pb2.Sampling) -> Self:
        """A field that the message leaves at zero takes this class's default."""
        given: dict[str, Any] = {
            descriptor.name: value for descriptor, value in message.ListFields()
        }
        given["logit_bias"] = dict(message.logit_bias)
        given["withheld_token_ids"] = tuple(message.withheld_token_ids)
        return cls(**given)
