"""Formats log lines, which say which process wrote them and for which trace."""

import atexit
import functools
import json
import logging
import re
import time
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from datetime import UTC, datetime

from pdmesh.telemetry.log_limits import RepeatLimit
from pdmesh.telemetry.log_writer import LogWriter

STDOUT_FD = 1
STDERR_FD = 2
PROGRESS_INTERVAL_S = 1.0
TRACE_ID = ContextVar("trace_id", default="")
"""The trace id of the request that the current task, or the task that started it, serves."""
FIELDS_ATTRIBUTE = "fields"
BARE_VALUE = re.compile(r"[\w.,:/+@-]+", re.ASCII)
"""A text line has any other value as a JSON string, so that no value can pass for another field."""


def with_fields(fields: Mapping[str, object]) -> dict[str, object]:
    """Returns a log call's `extra`. The fields become `name=value` words, or keys in JSON."""
    return {FIELDS_ATTRIBUTE: fields}


def _fields_of(record: logging.LogRecord) -> dict[str, object]:
    trace_id = TRACE_ID.get()
    own = vars(record).get(FIELDS_ATTRIBUTE, {})
    return {**own, "trace_id": trace_id} if trace_id else own


def _quoted(value: object) -> str:
    text = str(value)
    return text if BARE_VALUE.fullmatch(text) else json.dumps(text)


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        words = [f"{name}={_quoted(value)}" for name, value in _fields_of(record).items()]
        return " ".join([super().formatMessage(record), *words])


class _JsonFormatter(logging.Formatter):
    def __init__(self, process_name: str) -> None:
        super().__init__()
        self._process_name = process_name

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process_name,
            "message": record.getMessage(),
            **_fields_of(record),
        }
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return json.dumps(fields)


@functools.cache
def standard_error() -> LogWriter:
    return LogWriter(STDERR_FD)


@functools.cache
def _repeat_limit() -> RepeatLimit:
    limit = RepeatLimit()
    atexit.register(limit.report_all)
    return limit


def configure_logs(process_name: str, level: str, log_format: str = "text") -> None:
    handler = logging.StreamHandler(standard_error())
    handler.addFilter(_repeat_limit())
    if log_format == "json":
        handler.setFormatter(_JsonFormatter(process_name))
    else:
        escaped_name = process_name.replace("%", "%%")
        template = f"%(asctime)s %(levelname)-7s {escaped_name}: %(message)s"
        handler.setFormatter(_TextFormatter(template, "%H:%M:%S"))

    def describe_loss(num_lines: int) -> str:
        message = f"dropped {num_lines} lines, because the log was blocked or its disk was full"
        record = logging.LogRecord(__name__, logging.WARNING, __file__, 0, message, None, None)
        return handler.format(record) + handler.terminator

    standard_error().describe_loss = describe_loss
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("pdmesh").setLevel(level.upper())


def flush_logs() -> None:
    """Comes before `os._exit`, which skips the flush that Python's own exit does."""
    _repeat_limit().report_all()
    standard_error().drain()


def with_progress(steps: range, log: logging.Logger, activity: str) -> Iterator[int]:
    """Logs how far a loop has come. Lines, unlike a progress bar, can share a terminal or file."""
    logged_at = -PROGRESS_INTERVAL_S
    for number, step in enumerate(steps, 1):
        if time.monotonic() - logged_at >= PROGRESS_INTERVAL_S:
            log.info("%s: %d of %d", activity, number, len(steps))
            logged_at = time.monotonic()
        yield step
