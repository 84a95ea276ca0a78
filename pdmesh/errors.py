"""The errors that reach people: at start-up as one line, and in a request as a typed reply."""

import enum


class ExitError(Exception):
    """Ends a process with this message and no traceback."""

    exit_code = 1


class RestartError(ExitError):
    """A process has a fault that a restart will clear."""


class StartupError(ExitError):
    """A process can't run as asked. Starting it again unchanged won't help."""

    exit_code = 2


class RefusedError(StartupError):
    """A new worker can't pair with any of its peers."""

    exit_code = 3


class Code(enum.Enum):
    """Why a request failed. The values are the names of the gRPC status codes."""

    INVALID = "INVALID_ARGUMENT"
    NOT_FOUND = "NOT_FOUND"
    OVERLOADED = "RESOURCE_EXHAUSTED"
    UNAVAILABLE = "UNAVAILABLE"
    ABORTED = "ABORTED"
    """Work that had begun was given up."""
    UNAUTHENTICATED = "UNAUTHENTICATED"
    FORBIDDEN = "PERMISSION_DENIED"
    INTERNAL = "INTERNAL"


class RequestError(Exception):
    """A request failed. `field` names the parameter at fault, if one is."""

    def __init__(self, code: Code, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.field = field
        self.model_name = ""
        """The gateway fills this in once it knows which served model the request is for."""


def invalid(field: str, message: str) -> RequestError:
    return RequestError(Code.INVALID, f"{field}: {message}", field)


GRAMMAR_FIELD = "grammar"
"""Marks a worker's error in sampling, which no other worker would mend. Clients never see it."""


def non_finite_logits() -> RequestError:
    """The error that a worker sends when the model's output for one request is not a number.

    Every release of the gateway takes INTERNAL for a lost worker, and every release of the decode
    worker takes a prefill worker's error for a failed handoff unless it has GRAMMAR_FIELD.
    """
    message = "the model computed NaN or infinite logits for this request"
    return RequestError(Code.ABORTED, message, GRAMMAR_FIELD)
