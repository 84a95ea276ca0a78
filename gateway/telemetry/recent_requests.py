"""Remembers the requests that have ended, within a fixed amount of memory, for `/requests`."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import orjson

from ..request import Json
from .request_records import RequestRecord

MAX_BYTES = 32 << 20
OVERHEAD_BYTES = 450
"""This is what Python needs for a remembered request, beside the bytes of its entries and ids."""
LISTED_ANSWERS = 50
LISTED_REFUSALS = 20


class _EndedRequest(NamedTuple):
    ids: tuple[str, ...]
    has_failed: bool
    entries: bytes
    """As JSON the entries have a known size, and give the garbage collector nothing to walk."""

    @property
    def num_bytes(self) -> int:
        return OVERHEAD_BYTES + len(self.entries) + sum(map(len, self.ids))


class _RequestQueue:
    """Its requests are newest first. The oldest are dropped to make room."""

    def __init__(self, max_bytes: int) -> None:
        self.requests: deque[_EndedRequest] = deque()
        self._free_bytes = max_bytes

    def add(self, request: _EndedRequest) -> None:
        self.requests.appendleft(request)
        self._free_bytes -= request.num_bytes
        while self._free_bytes < 0:
            self._free_bytes += self.requests.pop().num_bytes


class RecentRequests:
    """Each model has an equal share of the memory, and so have the requests without an answer.

    So neither a busy model nor a flood of refusals displaces another model's requests.
    """

    def __init__(self, model_names: Sequence[str]) -> None:
        share = MAX_BYTES // (len(model_names) + 1)
        self._by_model = {name: _RequestQueue(share) for name in model_names}
        self._unanswered = _RequestQueue(share)

    def add(self, record: RequestRecord) -> None:
        queue = self._by_model[record.model_name] if record.timelines else self._unanswered
        # orjson's result keeps its whole buffer, which is larger, unless it is copied.
        entries = bytes(memoryview(orjson.dumps(record.describe())))
        queue.add(_EndedRequest(ids_of(record), bool(record.error), entries))

    def latest_answers(self) -> Iterator[Json]:
        for queue in self._by_model.values():
            yield from islice(_entries(queue.requests), LISTED_ANSWERS)

    def latest_refusals(self) -> list[Json]:
        refused = (request for request in self._unanswered.requests if request.has_failed)
        return list(islice(_entries(refused), LISTED_REFUSALS))

    def find(self, wanted_id: str) -> Iterator[Json]:
        for queue in (*self._by_model.values(), self._unanswered):
            found = (request for request in queue.requests if wanted_id in request.ids)
            yield from islice(_entries(found), LISTED_ANSWERS)


def ids_of(record: RequestRecord) -> tuple[str, ...]:
    return tuple({record.id, record.response_id, record.trace_id} - {""})


def _entries(requests: Iterable[_EndedRequest]) -> Iterator[Json]:
    for request in requests:
        yield from orjson.loads(request.entries)
