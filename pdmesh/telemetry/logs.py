"""Logs, as lines that say which process wrote them."""

import logging
import time
from collections.abc import Iterator

PROGRESS_INTERVAL_S = 1.0


def configure_logs(process_name: str, level: str) -> None:
    name = process_name.replace("%", "%%")
    logging.basicConfig(
        format=f"%(asctime)s %(levelname)-7s {name}: %(message)s", datefmt="%H:%M:%S", force=True
    )
    logging.getLogger("pdmesh").setLevel(level.upper())


def with_progress(steps: range, log: logging.Logger, activity: str) -> Iterator[int]:
    """Logs how far the loop has come. Lines, unlike a bar, can share a terminal or a file."""
    said_at = -PROGRESS_INTERVAL_S
    for done, step in enumerate(steps):
        if time.monotonic() - said_at >= PROGRESS_INTERVAL_S:
            log.info("%s: %d of %d", activity, done + 1, len(steps))
            said_at = time.monotonic()
        yield step
