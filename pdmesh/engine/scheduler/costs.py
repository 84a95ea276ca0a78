"""Estimates a step's time from recent steps, for speculation and for pacing."""

import sys
from dataclasses import dataclass

DECAY = 0.97
"""Each decode step multiplies the weight of all earlier ones by this."""
PROMPT_GAIN = 0.2
"""When prompt tokens get cheaper, a new measurement gets this weight. A rise counts at once."""
FIRST_PROMPT_BUDGET = 8
"""The prompt tokens that a paced step gets before any have been timed."""
ITL_MARGIN = 0.8
"""The share of the target ITL that a step may plan to use."""
LEAST_PROMPT_SHARE = 0.25
"""However long the decode rows take, prompts get this share of that time, so none starves."""
WIDE_REQUEST_SHARE = 0.5
"""One request's choices may lengthen a step of other requests by this share."""
MIN_ROWS_OF_A_REQUEST = 4
"""A request may always have this many of its choices in a step."""
USUAL_FIXED_COST_ROWS = 6
"""Until measurements say otherwise, a step's fixed cost is taken to equal this many rows'."""
MAX_ROW_COST_TOKENS = 8
"""A decode row is taken to cost at most as much as this many prompt tokens."""


@dataclass
class StepCosts:
    """A step costs a fixed time, a time for each decode row, and a time for each prompt token.

    The first two are a line, fitted to the steps that had no prompt tokens.
    """

    _mean_rows: float = 0.0
    _mean_step_s: float = 0.0
    _rows_variance: float = 0.0
    _covariance: float = 0.0
    _total_weight: float = 0.0
    _prompt_token_s: float = 0.0

    def record(self, decode_rows: int, prompt_tokens: int, step_s: float) -> None:
        if prompt_tokens:
            self._record_prompt_step(decode_rows, prompt_tokens, step_s)
        else:
            self._record_decode_step(decode_rows, step_s)

    def _record_prompt_step(self, decode_rows: int, prompt_tokens: int, step_s: float) -> None:
        # The decode rows' time may be overestimated, so the prompts are charged at least a share.
        least_s = step_s * prompt_tokens / (prompt_tokens + MAX_ROW_COST_TOKENS * decode_rows)
        token_s = max(step_s - self._decode_s(decode_rows), least_s) / prompt_tokens
        smoothed_s = (1 - PROMPT_GAIN) * self._prompt_token_s + PROMPT_GAIN * token_s
        self._prompt_token_s = max(token_s, smoothed_s)

    def _record_decode_step(self, rows: int, step_s: float) -> None:
        self._total_weight = self._total_weight * DECAY + 1
        share = 1 / self._total_weight
        extra_rows = rows - self._mean_rows
        extra_s = step_s - self._mean_step_s
        self._mean_rows += share * extra_rows
        self._mean_step_s += share * extra_s
        self._rows_variance = (1 - share) * (self._rows_variance + share * extra_rows**2)
        self._covariance = (1 - share) * (self._covariance + share * extra_rows * extra_s)

    @property
    def _row_s(self) -> float:
        """The least-squares slope, pulled to a usual one while the number of rows hardly varies."""
        usual_s = self._mean_step_s / (self._mean_rows + USUAL_FIXED_COST_ROWS)
        fitted_s = (self._covariance + usual_s) / (self._rows_variance + 1)
        return min(max(fitted_s, 0.0), self._mean_step_s / max(self._mean_rows, 1))

    def _decode_s(self, rows: int) -> float:
        return self._mean_step_s + self._row_s * (rows - self._mean_rows) if rows else 0.0

    def break_even(self, num_decoding: int) -> float:
        """Returns the acceptance rate at which a draft token saves as much as its row costs."""
        step_s = self._decode_s(num_decoding)
        return self._row_s * num_decoding / step_s if step_s > 0 else 0.0

    def rows_beside(self, other_rows: int) -> int:
        """Returns how many decode rows one request may add to a step that has these others."""
        if not self._row_s:
            return sys.maxsize
        rows = int(WIDE_REQUEST_SHARE * self._decode_s(other_rows) / self._row_s)
        return max(rows, MIN_ROWS_OF_A_REQUEST)

    def spare_share(self, decode_rows: int, target_itl_s: float) -> float:
        """Returns the share of a paced step that these decode rows leave for prompts."""
        return max(0.0, 1 - self._decode_s(decode_rows) / (ITL_MARGIN * target_itl_s))

    def prompt_budget(self, decode_rows: int, target_itl_s: float) -> int:
        """Returns how many prompt tokens fit beside these decode rows, which is at least one."""
        if not self._prompt_token_s:
            return FIRST_PROMPT_BUDGET
        decode_s = self._decode_s(decode_rows)
        spare_s = max(ITL_MARGIN * target_itl_s - decode_s, LEAST_PROMPT_SHARE * decode_s)
        return max(1, int(spare_s / self._prompt_token_s))
