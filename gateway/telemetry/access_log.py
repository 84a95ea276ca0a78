"""Logs one line for each client request, and lists and finds the requests for `/requests`."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from operator import itemgetter

from pdmesh.telemetry.logs import with_fields

from ..request import Json
from .recent_requests import RecentRequests, ids_of
from .request_records import RequestRecord
from .timelines import Timeline

log = logging.getLogger(__name__)

LISTED_RUNNING_ANSWERS = 200
DIGITS_OF_SECONDS = 4


class AccessLog:
    def __init__(self, model_names: Sequence[str], writes_lines: bool = True) -> None:
        self._writes_lines = writes_lines
        self._running: dict[RequestRecord, None] = {}
        """The requests under way, as an ordered set with the oldest first."""
        self._ended = RecentRequests(model_names)

    @contextmanager
    def recording(self, record: RequestRecord) -> Iterator[None]:
        """The request ends with the block, in whatever way."""
        self._running[record] = None
        try:
            yield
        finally:
            del self._running[record]
            self._ended.add(record)
            if self._writes_lines and log.isEnabledFor(logging.INFO):
                log.info("request", extra=with_fields(_line_fields(record)))

    def running(self, wanted_id: str | None = None) -> list[RequestRecord]:
        """Returns the oldest requests whose answers have begun, since those are the slow ones."""
        records = (record for record in self._running if record.timelines)
        if wanted_id is not None:
            records = (record for record in records if wanted_id in ids_of(record))
        return list(islice(records, LISTED_RUNNING_ANSWERS))

    def latest_answers(self) -> list[Json]:
        return _newest_first(chain(self._running_answers(), self._ended.latest_answers()))

    def latest_refusals(self) -> list[Json]:
        return self._ended.latest_refusals()

    def find(self, wanted_id: str) -> list[Json]:
        """Takes a request's id, its reply's id or its trace id. Several may have the same."""
        return _newest_first(chain(self._running_answers(wanted_id), self._ended.find(wanted_id)))

    def _running_answers(self, wanted_id: str | None = None) -> Iterator[Json]:
        entries = chain.from_iterable(record.describe() for record in self.running(wanted_id))
        return islice(entries, LISTED_RUNNING_ANSWERS)


def _newest_first(entries: Iterable[Json]) -> list[Json]:
    return sorted(entries, key=itemgetter("created"), reverse=True)


def _line_fields(record: RequestRecord) -> dict[str, object]:
    fields = {
        "id": record.id,
        "route": record.route,
        "status": record.status,
        "outcome": record.outcome,
        "error": record.error,
        "duration_s": record.age_s,
        "model": record.model_name,
        **_answer_fields(record.timelines),
        "receive_s": record.receive_s,
        "client": record.client,
        "tenant": record.reservation and record.reservation.tenant,
        "response_id": record.response_id if record.response_id != record.id else None,
        "trace_id": record.trace_id,
    }
    return {
        name: round(value, DIGITS_OF_SECONDS) if isinstance(value, float) else value
        for name, value in fields.items()
        if value not in (None, "")
    }


def _answer_fields(timelines: Sequence[Timeline]) -> Json:
    """Of several answers, the line describes the one that took longest."""
    if not timelines:
        return {}
    slowest = max(timelines, key=lambda timeline: timeline.duration_s).summary()
    return {
        "answers": len(timelines) if len(timelines) > 1 else None,
        "prompt_tokens": slowest["prompt_tokens"],
        "cached_tokens": slowest["cached_tokens"],
        "completion_tokens": slowest["completion_tokens"],
        "ttft_s": slowest["first_token_s"],
        **{f"{stage}_s": seconds for stage, seconds in slowest["first_token_stages"].items()},
        "transfer_s": slowest["transfer_s"] or None,
        "mean_itl_s": slowest["mean_itl_s"],
        "max_itl_s": slowest["max_itl_s"],
        "prefill": ",".join(slowest["prefill_workers"]),
        "decode": ",".join(slowest["decode_workers"]),
        "failovers": ",".join(slowest["failovers"]),
    }
