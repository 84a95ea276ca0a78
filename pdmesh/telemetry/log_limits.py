"""Limits how often a warning or an error is logged, so that no client can flood the log."""

import logging
import threading
import time
from collections import Counter
from dataclasses import dataclass, field

log = logging.getLogger(__name__)

PERIOD_S = 10.0
MAX_SAME_LINES = 3
MAX_LINES = 50
"""In each period, one statement in the source may log this many lines that differ."""
MAX_QUOTED_CHARACTERS = 200
"""Lines count as the same if they begin with the same characters, up to this many."""


@dataclass
class _Period:
    """What one statement has logged lately."""

    end: float
    logged: Counter[str] = field(default_factory=Counter)
    num_left_out: int = 0
    last_left_out: str = ""


def _start_of_message(record: logging.LogRecord) -> str:
    try:
        return record.getMessage()[:MAX_QUOTED_CHARACTERS]
    except (TypeError, ValueError):  # The handler will report it, and the caller must go on.
        return str(record.msg)


class RepeatLimit(logging.Filter):
    """Lines below the level of a warning all pass, since the operator has asked for them."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.RLock()
        self._periods: dict[tuple[str, int], _Period] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING or record.name == log.name:
            return True
        text = _start_of_message(record)
        statement = record.pathname, record.lineno
        now = time.monotonic()
        with self._lock:
            period = self._periods.get(statement)
            if period is None or now >= period.end:
                period = self._periods[statement] = _Period(now + PERIOD_S)
            if period.logged[text] < MAX_SAME_LINES and period.logged.total() < MAX_LINES:
                period.logged[text] += 1
                return True
            if not period.num_left_out:
                timer = threading.Timer(period.end - now, self._report, [period])
                timer.daemon = True
                timer.start()
            period.num_left_out += 1
            period.last_left_out = text
            return False

    def report_all(self) -> None:
        """Says now what would have been said at the end of each period."""
        for period in list(self._periods.values()):
            self._report(period)

    def _report(self, period: _Period) -> None:
        with self._lock:
            num_left_out = period.num_left_out
            period.num_left_out = 0
        if num_left_out:
            log.warning("left out %d more lines like this: %s", num_left_out, period.last_left_out)
