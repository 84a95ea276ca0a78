"""Logs, as lines that say which process wrote them, and for which trace."""

import json
import logging
import time
from collections.abc import Iterator
from contextvars import ContextVar
from datetime import UTC, datetime

PROGRESS_INTERVAL_S = 1.0
TRACE_ID = ContextVar("trace_id", default="")
"""Of the request that the current task, or the one that started it, is serving."""


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        trace_id = TRACE_ID.get()
        return super().formatMessage(record) + (f" trace_id={trace_id}" if trace_id else "")


class _Json(logging.Formatter):
    def __init__(self, process_name: str) -> None:
        super().__init__()
        self._process_name = process_name

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process_name,
            "message": record.getMessage(),
            "trace_id": TRACE_ID.get(),
            "exception": record.exc_info and self.formatException(record.exc_info),
        }
        return json.dumps({name: value for name, value in fields.items() if value})


def configure_logs(process_name: str, level: str, form: str = "text") -> None:
    handler, name = logging.StreamHandler(), process_name.replace("%", "%%")
    text = _Text(f"%(asctime)s %(levelname)-7s {name}: %(message)s", "%H:%M:%S")
    handler.setFormatter(_Json(process_name) if form == "json" else text)
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("pdmesh").setLevel(level.upper())


def with_progress(steps: range, log: logging.Logger, activity: str) -> Iterator[int]:
    """Logs how far the loop has come. Lines, unlike a bar, can share a terminal or a file."""
    said_at = -PROGRESS_INTERVAL_S
    for done, step in enumerate(steps):
        if time.monotonic() - said_at >= PROGRESS_INTERVAL_S:
            log.info("%s: %d of %d", activity, done + 1, len(steps))
            said_at = time.monotonic()
        yield step
