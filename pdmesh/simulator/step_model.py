"""How long a model step takes, as a function of what is in it."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, NamedTuple, Self

from pydantic import Field

from pdmesh.kv.spans import TokenSpan

Duration = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class StepShape(NamedTuple):
    rows: int
    """The tokens that pass through the model, of prompts and of answers."""
    sequences: int
    """Each sequence gets a row of logits."""
    context_tokens: int
    """Attention reads the KV of this many tokens."""
    prompt_pairs: int
    """Attention over prompts multiplies this many pairs of a query and a key."""
    decode_rows: int

    @classmethod
    def of(cls, spans: Iterable[TokenSpan]) -> Self:
        rows = sequences = context_tokens = prompt_pairs = decode_rows = 0
        for span in spans:
            own_rows = span.end - span.start
            rows += own_rows
            sequences += 1
            context_tokens += span.end
            if span.is_prompt:
                prompt_pairs += own_rows * (span.start + span.end + 1) // 2
            else:
                decode_rows += own_rows
        return cls(rows, sequences, context_tokens, prompt_pairs, decode_rows)


@dataclass(frozen=True)
class StepModel:
    """The layers' time is a curve, since a few rows cost hardly more than reading the weights.

    The curve joins the points (`rows`, `rows_s`), and its last piece goes on without end.
    """

    rows: tuple[int, ...]
    rows_s: tuple[Duration, ...]
    sequence_s: Duration
    context_token_s: Duration
    prompt_pair_s: Duration

    def __post_init__(self) -> None:
        rises = all(low < high for low, high in pairwise(self.rows))
        if not (rises and len(self.rows) == len(self.rows_s) > 1 and self.rows[0] == 1):
            raise ValueError("rows must rise from 1, and rows_s must have a time for each")
        if not self.rows_s[0] or any(low > high for low, high in pairwise(self.rows_s)):
            raise ValueError("rows_s must be above zero, and never fall")

    def duration_s(self, shape: StepShape) -> float:
        rows = self.rows
        rows_s = self.rows_s
        high = bisect.bisect_left(rows, shape.rows, 1, len(rows) - 1)
        low = high - 1
        row_s = (rows_s[high] - rows_s[low]) / (rows[high] - rows[low])
        return (
            rows_s[low]
            + row_s * (shape.rows - rows[low])
            + self.sequence_s * shape.sequences
            + self.context_token_s * shape.context_tokens
            + self.prompt_pair_s * shape.prompt_pairs
        )

    def reading_share(self, shape: StepShape) -> float:
        """Returns the share of the step that goes into reading the weights and the KV."""
        reading_s = self.rows_s[0] + self.sequence_s + self.context_token_s * shape.context_tokens
        return reading_s / self.duration_s(shape)
