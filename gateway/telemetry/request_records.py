"""What is known of one client request, from its arrival to its end, without any of its text."""

import re
import secrets
import time
from collections.abc import Sequence

from pdmesh.errors import RequestError
from pdmesh.telemetry.tracing import describe_failure

from ..quotas import Reservation
from ..request import Json
from .timelines import NO_ANSWER, Timeline

REQUEST_ID_HEADER = "x-request-id"
CLIENT_ID = re.compile(r"[!-~]{1,128}")
"""A client's own id is kept if it has this form, which is safe in a header and on a terminal."""
MAX_DESCRIBED_ANSWERS = 16
MAX_ERROR_CHARACTERS = 300


class RequestRecord:
    def __init__(self, route: str, client: str, client_id: str | bytes | None) -> None:
        """`client` is the caller's address, and `client_id` its `X-Request-Id`."""
        self.route = route
        self.client = client
        self.created = time.time()
        self.response_id = ""
        """The id in the reply's body. It is unique, and the workers know the request by it."""
        self.trace_id = ""
        self.status: int | str | None = None
        """The HTTP status, or the name of the gRPC status, once it has been sent."""
        self.error = ""
        self.reservation: Reservation | None = None
        self._arrived_at = time.monotonic()
        self._error_kind = ""
        is_valid = isinstance(client_id, str) and CLIENT_ID.fullmatch(client_id)
        self._id = str(client_id) if is_valid else ""

    @property
    def id(self) -> str:
        """The client's own id, or else that of the reply. Once read, it stays the same."""
        self._id = self._id or self.response_id or f"req-{secrets.token_hex(16)}"
        return self._id

    @property
    def model_name(self) -> str:
        return self.reservation.model_name if self.reservation else ""

    @property
    def timelines(self) -> Sequence[Timeline]:
        return self.reservation.timelines if self.reservation else ()

    @property
    def age_s(self) -> float:
        return time.monotonic() - self._arrived_at

    @property
    def receive_s(self) -> float | None:
        """How long the request's body took to arrive, if the request was then admitted."""
        if not (self.reservation and self.reservation.admitted_at):
            return None
        return self.reservation.admitted_at - self._arrived_at

    @property
    def outcome(self) -> str:
        """An error's code, `cancelled`, its answers' finish reasons, or else `ok`."""
        finish_reasons = sorted({timeline.outcome for timeline in self.timelines})
        return self._error_kind or ",".join(finish_reasons) or "ok"

    def on_error(self, error: RequestError) -> None:
        self.on_failure(error.code.name.lower(), describe_failure(error))

    def on_failure(self, kind: str, reason: str) -> None:
        """`reason` must quote nothing of the request."""
        self._error_kind = kind
        self.error = reason[:MAX_ERROR_CHARACTERS]

    def on_cancel(self) -> None:
        self._error_kind = self._error_kind or "cancelled"

    def describe(self) -> list[Json]:
        """Returns the entries of `/requests`: one for each answer, or one that has no answer."""
        shared = {
            "id": self.id,
            "response_id": self.response_id,
            "trace_id": self.trace_id,
            "route": self.route,
            "client": self.client,
            "model": self.model_name,
            "created": self.created,
            "receive_s": self.receive_s,
            "status": self.status,
            "error": self.error or None,
        }
        if not self.timelines:
            return [shared | NO_ANSWER | {"outcome": self.outcome, "duration_s": self.age_s}]
        return [shared | each.describe() for each in self.timelines[:MAX_DESCRIBED_ANSWERS]]
