"""Shares the gateway's places and memory between tenants, and counts what each request holds."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from pdmesh.errors import Code, RequestError
from pdmesh.quota import FairQuota

from . import limits
from .heap import HeapTrimmer
from .telemetry.timelines import Timeline

BYTES_FOR_SMALL_BODIES = 32 << 20
BODY_HEADROOM = 7
"""A large body must leave room for this many more of its size, so it can't shut out smaller."""
GROWTH_ALLOWANCE = 2
"""Replies that have begun may take memory to this multiple of the limit that new requests meet."""


class Quotas:
    """Those of one model, or of the requests whose model isn't known yet, which have no name."""

    def __init__(self, num_places: Callable[[], int], model_name: str = "") -> None:
        self.model_name = model_name
        self.num_places = num_places
        self.places = FairQuota()
        self.body_bytes = FairQuota()
        """The bodies that are arriving, or waiting to be parsed."""
        self.answer_bytes = FairQuota()
        """What admitted requests hold: their prompts and schemas, and replies not yet sent."""
        self.num_answers = 0
        self.heap = HeapTrimmer()

    @property
    def max_answer_bytes(self) -> int:
        return max(limits.MAX_ANSWER_BYTES, self.num_places() * limits.ANSWER_BYTES_PER_PLACE)

    def check_places(self, tenant: str, num_answers: int) -> int:
        """Returns the places that these answers take. One that could never fit takes them all."""
        limit = max(1, self.num_places())
        num_places = min(num_answers, limit)
        if not self.places.has_room(tenant, num_places, limit):
            raise RequestError(Code.OVERLOADED, self.describe_queue())
        return num_places

    def has_place(self, tenant: str) -> bool:
        return self.places.has_room(tenant, 1, max(1, self.num_places()))

    def describe_queue(self) -> str:
        return f"{self.num_answers} answers are running or waiting (max_queued_requests)"


class _Holding:
    """One request's part of a quota."""

    def __init__(self, quota: FairQuota, tenant: str) -> None:
        self._quota = quota
        self._tenant = tenant
        self.amount = 0

    def set(self, amount: int) -> None:
        if amount != self.amount:
            self._quota.take(self._tenant, amount - self.amount)
            self.amount = amount

    def grow(self, amount: int, limit: int, refusal: str) -> None:
        if not self._quota.has_room(self._tenant, amount, limit):
            raise RequestError(Code.OVERLOADED, refusal)
        self.set(self.amount + amount)


class Reservation:
    """What one request holds, from its first byte until its reply has left."""

    def __init__(self, quotas: Quotas, tenant: str) -> None:
        self.tenant = tenant
        self.admitted_at = 0.0
        """The monotonic time at which the request got its first place."""
        self.timelines: Sequence[Timeline] = ()
        """There is one for each answer, once the answers have begun."""
        self._quotas = quotas
        self._places = _Holding(quotas.places, tenant)
        self._body_bytes = _Holding(quotas.body_bytes, tenant)
        self._answer_bytes = _Holding(quotas.answer_bytes, tenant)
        self._num_answers = 0

    @property
    def model_name(self) -> str:
        """It is empty until the request's model is known."""
        return self._quotas.model_name

    def hold_body(self, num_bytes: int, expected_bytes: int) -> None:
        """Notes how much of the body is in memory. A small body that is whole is never refused."""
        size = max(num_bytes, expected_bytes)
        is_small = size <= limits.SMALL_BODY_BYTES
        if (is_small and num_bytes == expected_bytes) or num_bytes <= self._body_bytes.amount:
            self._body_bytes.set(num_bytes)
            return
        limit = limits.MAX_BUFFERED_BYTES
        if not is_small:
            limit -= BYTES_FOR_SMALL_BODIES + BODY_HEADROOM * size
        refusal = "too many large requests are arriving or waiting"
        self._body_bytes.grow(num_bytes - self._body_bytes.amount, limit, refusal)

    @contextmanager
    def answering(self) -> Iterator[None]:
        """Within the block, the request has one place until `hold_answers` says how many."""
        self.admitted_at = time.monotonic()
        self._set_answers(1, self._quotas.check_places(self.tenant, 1))
        try:
            yield
        finally:
            self._set_answers(0, 0)

    def move_to(self, quotas: Quotas) -> None:
        """Exchanges the request's one place for a place in `quotas`, before it holds any answer."""
        if quotas is self._quotas:
            return
        self._set_answers(0, 0)
        self._quotas = quotas
        self._places = _Holding(quotas.places, self.tenant)
        self._answer_bytes = _Holding(quotas.answer_bytes, self.tenant)
        self._set_answers(1, quotas.check_places(self.tenant, 1))

    def hold_answers(self, num_answers: int, num_bytes: int) -> None:
        quotas = self._quotas
        if num_answers > self._num_answers:
            self._set_answers(0, 0)
            self._set_answers(num_answers, quotas.check_places(self.tenant, num_answers))
        if num_bytes <= limits.SMALL_BODY_BYTES:  # The places bound these.
            self._answer_bytes.set(self._answer_bytes.amount + num_bytes)
            return
        limit = quotas.max_answer_bytes
        refusal = "the requests that are running or waiting hold too much memory"
        self._answer_bytes.grow(min(num_bytes, limit), limit, refusal)

    def hold_reply(self, num_bytes: int) -> None:
        """Adds these bytes of a reply that can't be sent yet."""
        if self._answer_bytes.amount + num_bytes <= limits.SMALL_BODY_BYTES:
            self._answer_bytes.set(self._answer_bytes.amount + num_bytes)
            return
        limit = GROWTH_ALLOWANCE * self._quotas.max_answer_bytes
        self._answer_bytes.grow(num_bytes, limit, "unsent replies hold too much memory")

    def release_body(self) -> None:
        self._release(self._body_bytes)

    def release(self) -> None:
        self._release(self._body_bytes)
        self._release(self._answer_bytes)

    def _release(self, num_bytes: _Holding) -> None:
        if num_bytes.amount > limits.SMALL_BODY_BYTES:
            self._quotas.heap.on_freed()
        num_bytes.set(0)

    def _set_answers(self, num_answers: int, num_places: int) -> None:
        self._quotas.num_answers += num_answers - self._num_answers
        self._num_answers = num_answers
        self._places.set(num_places)
