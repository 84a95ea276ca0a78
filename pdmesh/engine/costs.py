"""What steps have been costing, for the choices that depend on it."""

from dataclasses import dataclass

MEMORY = 0.97
"""How much of an average one more step leaves standing."""
FIRST_SLICE = 8
MARGIN = 0.8
"""Of a target gap, the share that a step may plan to use."""


@dataclass
class StepCosts:
    """Answers cost a fixed time, plus a time for each row. Prompts add a time for each token."""

    _rows: float = 0.0
    _seconds: float = 0.0
    _variance: float = 0.0
    _covariance: float = 0.0
    _weight: float = 0.0
    _prompt_token_s: float = 0.0

    def record(self, rows: int, prompt_tokens: int, seconds: float) -> None:
        if prompt_tokens:
            # At least its share by rows: the answers' time may have been overestimated.
            extra_s = max(
                seconds - self._answers_s(rows),
                seconds * prompt_tokens / (prompt_tokens + 8 * rows),
            )
            token_s, known = extra_s / prompt_tokens, self._prompt_token_s
            self._prompt_token_s = max(
                token_s, 0.8 * known + 0.2 * token_s
            )  # Slow to trust a fall.
            return
        self._weight = self._weight * MEMORY + 1
        share, more_rows, longer = 1 / self._weight, rows - self._rows, seconds - self._seconds
        self._rows += share * more_rows
        self._seconds += share * longer
        self._variance = (1 - share) * (self._variance + share * more_rows**2)
        self._covariance = (1 - share) * (self._covariance + share * more_rows * longer)

    @property
    def _row_s(self) -> float:
        """A least-squares slope, drawn to a usual one while the number of rows hardly varies."""
        usual = self._seconds / (self._rows + 6)
        fitted = (self._covariance + usual) / (self._variance + 1)
        return min(max(fitted, 0.0), self._seconds / max(self._rows, 1))

    def _answers_s(self, rows: int) -> float:
        return self._seconds + self._row_s * (rows - self._rows) if rows else 0.0

    def break_even(self, num_answers: int) -> float:
        """How likely a guess must be to save as much time as its row costs."""
        step_s = self._answers_s(num_answers)
        return self._row_s * num_answers / step_s if step_s > 0 else 0.0

    def spare_share(self, rows: int, gap_s: float) -> float:
        return max(0.0, 1 - self._answers_s(rows) / (MARGIN * gap_s))

    def prompt_budget(self, rows: int, gap_s: float) -> int:
        """Prompt tokens that fit beside these rows of answers. One always does."""
        if not self._prompt_token_s:
            return FIRST_SLICE
        return max(1, int((MARGIN * gap_s - self._answers_s(rows)) / self._prompt_token_s))
