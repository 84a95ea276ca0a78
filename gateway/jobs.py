"""A job is work whose cost a client decides, such as parsing a body or writing a reply.

Its size is that of a request body that would cost as much. A job may be sent to another process,
so it must be a function that can be pickled, with its arguments and its result.
"""

import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Self, TypeVar

from pdmesh.errors import Code, RequestError

Result = TypeVar("Result")
Job = Callable[[], Result]

_max_size: ContextVar[float] = ContextVar("max_size", default=math.inf)


@dataclass(frozen=True)
class Refusal:
    """A job's `RequestError`, without the traceback that would keep the job's data in memory."""

    code: Code
    message: str
    field: str | None

    @classmethod
    def of(cls, error: RequestError) -> Self:
        return cls(error.code, str(error), error.field)

    def to_error(self) -> RequestError:
        return RequestError(self.code, self.message, self.field)


@dataclass(frozen=True)
class Outgrown:
    """The job has turned out to be too large for where it ran."""

    size: int


class _OutgrownError(BaseException):
    """It is not an `Exception`, so that nothing within the job takes it for a failure."""


def report_size(size: int) -> None:
    """A job calls this before work that its stated size may not cover. It may then be restarted."""
    if size > _max_size.get():
        raise _OutgrownError(size)


def attempt(job: Job[Result], max_size: float = math.inf) -> Result | Refusal | Outgrown:
    token = _max_size.set(max_size)
    try:
        return job()
    except RequestError as error:
        return Refusal.of(error)
    except _OutgrownError as error:
        return Outgrown(*error.args)
    finally:
        _max_size.reset(token)
