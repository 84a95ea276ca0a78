"""How a client API writes its replies, and the jobs that read its bodies and call its writer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

import orjson

from pdmesh.errors import RequestError
from pdmesh.v1.inference_pb2 import GenerateResponse

from ..catalog import Catalog
from ..jobs import Refusal
from ..limits import Data
from ..preprocessor import PreparedRequest
from ..request import Json, Request

WHOLE_REPLY_INTERVAL = 64
"""A reply that isn't streamed takes its tokens this many at a time, which costs far less."""


class ReplyWriter(ABC):
    """Writes the reply to one request, either whole or as server-sent events.

    Jobs carry it between processes, so it must be picklable.
    """

    request: Request
    is_streamed: bool
    num_kept_bytes = 0
    """The memory that it needs for what it has yet to write, unless that is always small."""

    @property
    def tokens_per_output(self) -> int | None:
        """None stands for the gateway's `stream_interval`."""
        return self.request.stream_interval if self.is_streamed else WHOLE_REPLY_INTERVAL

    @abstractmethod
    def whole(self, outputs: Sequence[GenerateResponse]) -> Json:
        """Returns the body of a reply that isn't streamed."""

    @abstractmethod
    def events(self, output: GenerateResponse) -> bytes:
        """Returns the events for the next output of a stream."""

    @abstractmethod
    def closing_events(self) -> bytes:
        """Returns the events that end a stream that has succeeded."""


ParseBody = Callable[[Data, Catalog], ReplyWriter]
Respond = Callable[[Data, Catalog], Json]


def prepare(
    parse: ParseBody, tenant: str, data: Data, catalog: Catalog
) -> tuple[str, tuple[ReplyWriter, PreparedRequest] | Refusal]:
    """Returns the request's id first, since a body that could be parsed has one even if refused."""
    writer = parse(data, catalog)
    request = replace(writer.request, tenant=tenant, stream_interval=writer.tokens_per_output)
    try:
        prepared = catalog.prepare(request)
    except RequestError as error:
        return request.id, Refusal.of(error)
    writer.request = prepared.request
    return request.id, (writer, prepared)


def write_response(respond: Respond, data: Data, catalog: Catalog) -> bytes:
    return orjson.dumps(respond(data, catalog))


def write_whole(writer: ReplyWriter, outputs: Sequence[bytes]) -> bytes:
    return orjson.dumps(writer.whole(list(map(GenerateResponse.FromString, outputs))))


def write_events(writer: ReplyWriter, output: bytes) -> tuple[ReplyWriter, bytes]:
    """Returns the writer too, since the job may have changed a copy of it."""
    return writer, writer.events(GenerateResponse.FromString(output))
