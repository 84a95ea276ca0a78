"""Sends an answer's tokens to its gateway, on the request's own call or on a shared stream.

`pdmesh.rpc.token_stream` has the moves between the two, and the reason for them.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from pdmesh.errors import invalid
from pdmesh.rpc.token_stream import StreamMove, StreamState
from pdmesh.v1.decode_pb2 import DecodeGenerateRequest, DecodeGenerateResponse, FollowResponse

MAX_UNSENT_TOKENS = 1 << 16
"""Beyond this many, answers return to their own calls, where a write waits for the reader."""
MAX_NAME_CHARACTERS = 64


class SharedStream:
    """One gateway's `Decode.Follow` call. Its three lists make up the next message."""

    def __init__(self) -> None:
        self.slots: list[int] = []
        """For each of `token_ids`, the number that the gateway gave its answer."""
        self.token_ids: list[int] = []
        self.returned: list[int] = []
        self.has_unsent = asyncio.Event()
        self.is_open = True

    @property
    def has_room(self) -> bool:
        return self.is_open and len(self.slots) + len(self.returned) < MAX_UNSENT_TOKENS

    def end(self) -> None:
        self.is_open = False
        self.has_unsent.set()

    async def run(self, send: Callable[[FollowResponse], Awaitable[None]]) -> None:
        """Sends until `end`. Tokens that come while one message is being sent make up the next."""
        while self.is_open or self.has_unsent.is_set():
            await self.has_unsent.wait()
            self.has_unsent.clear()
            message = FollowResponse(
                slots=self.slots, token_ids=self.token_ids, returned=self.returned
            )
            self.slots = []
            self.token_ids = []
            self.returned = []
            await send(message)


class SharedStreams:
    """A worker's open shared streams, by the names that their gateways chose."""

    def __init__(self) -> None:
        self._by_name: dict[str, SharedStream] = {}

    def find(self, name: str) -> SharedStream | None:
        return self._by_name.get(name)

    @contextmanager
    def opened(self, name: str) -> Iterator[SharedStream]:
        if not 0 < len(name) <= MAX_NAME_CHARACTERS or name in self._by_name:
            raise invalid("feed", f"must be new, and have 1 to {MAX_NAME_CHARACTERS} characters")
        stream = SharedStream()
        self._by_name[name] = stream
        try:
            yield stream
        finally:
            del self._by_name[name]
            stream.end()


class TokenSender:
    """Sends one answer. Its owner must call `leave_shared_stream` when the answer ends."""

    _shared_stream: SharedStream
    """This is set when the answer joins a shared stream."""

    def __init__(
        self,
        streams: SharedStreams,
        request: DecodeGenerateRequest,
        write: Callable[[DecodeGenerateResponse], Awaitable[None]],
    ) -> None:
        self._streams = streams
        self._stream_name = request.feed
        self._slot = request.feed_slot
        self._write = write
        self._state = StreamState(request)

    def offer(self, token_id: int) -> bool:
        """Returns whether the shared stream took the token. If not, the caller must `send` it."""
        if not self._state.is_on_shared_stream:
            return False
        stream = self._shared_stream
        if not stream.has_room:
            return False
        stream.slots.append(self._slot)
        stream.token_ids.append(token_id)
        stream.has_unsent.set()
        return True

    async def send(self, reply: DecodeGenerateResponse, only_tokens_follow: bool = False) -> None:
        """Writes on the request's own call. If only tokens follow, the answer may then move."""
        self.leave_shared_stream()
        if only_tokens_follow and self._join_shared_stream():
            reply.continues_on_feed = True
        await self._write(reply)

    def _join_shared_stream(self) -> bool:
        if not self._state.allows(StreamMove.JOIN):
            return False
        stream = self._streams.find(self._stream_name)
        if stream is None or not stream.has_room:
            return False
        self._state.apply(StreamMove.JOIN)
        self._shared_stream = stream
        return True

    def leave_shared_stream(self) -> None:
        """Returns the answer to its own call, if it is on the shared stream."""
        if self._state.is_on_shared_stream:
            self._state.apply(StreamMove.RETURN)
            self._shared_stream.returned.append(self._slot)
            self._shared_stream.has_unsent.set()
