"""Reads a decode worker's shared stream, where one message has the next token of many answers.

`pdmesh.rpc.token_stream` has an answer's moves to and from that stream.
"""

import asyncio
import itertools
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import grpc

from pdmesh.rpc.token_stream import StreamMove
from pdmesh.v1.decode_pb2 import FollowRequest, FollowResponse
from pdmesh.v1.decode_pb2_grpc import DecodeStub

LARGE_MESSAGE_TOKENS = 256
LINGER_S = 0.002
"""After a large message, readers wait this long for any messages that have queued behind it.

Otherwise a gateway that is behind would still make a write for each token, and never catch up.
"""


class TokenInbox:
    """The tokens that the shared stream has brought for one call, and that are still unread."""

    def __init__(self, slot: int, max_tokens: int) -> None:
        self.slot = slot
        """The number that stands for this answer in the shared stream's messages."""
        self.token_ids: deque[int] = deque()
        self.num_tokens_allowed = max_tokens
        self.closing_move: StreamMove | None = None
        """The move that comes after the last of `token_ids`, once the inbox is closed."""
        self._reader: asyncio.Future[None] | None = None

    def wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    def close(self, move: StreamMove) -> None:
        """Only the first call counts."""
        if self.closing_move is None:
            self.closing_move = move
            self.wake()

    async def next(self) -> int | None:
        """Returns the next token, or None once the inbox is closed and empty."""
        if not self.token_ids and self.closing_move is None:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        return self.token_ids.popleft() if self.token_ids else None


class SharedStreamReader:
    """One `Decode.Follow` call, which ends with its channel at the latest."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self.name = uuid.uuid4().hex
        self._inboxes: dict[int, TokenInbox] = {}
        self._slots = itertools.count()
        self._to_wake: list[TokenInbox] = []
        self._linger: asyncio.TimerHandle | None = None
        self._task = asyncio.create_task(self._follow(channel))

    @property
    def is_open(self) -> bool:
        return not self._task.done()

    @contextmanager
    def inbox(self, max_tokens: int) -> Iterator[TokenInbox]:
        inbox = TokenInbox(next(self._slots), max_tokens)
        self._inboxes[inbox.slot] = inbox
        try:
            yield inbox
        finally:
            del self._inboxes[inbox.slot]

    async def _follow(self, channel: grpc.aio.Channel) -> None:
        try:
            with suppress(grpc.RpcError, grpc.aio.UsageError):
                async for message in DecodeStub(channel).Follow(FollowRequest(feed=self.name)):
                    self._deliver(message)
                    self._wake_or_linger(len(message.slots))
        finally:
            self._break_all()

    def _break_all(self) -> None:
        for inbox in self._inboxes.values():
            inbox.close(StreamMove.BREAK)

    def _deliver(self, message: FollowResponse) -> None:
        if len(message.slots) != len(message.token_ids):
            self._break_all()
            return
        inboxes = self._inboxes
        for slot, token_id in zip(message.slots, message.token_ids, strict=False):
            inbox = inboxes.get(slot)
            if inbox is None or inbox.closing_move is not None:
                continue
            if inbox.num_tokens_allowed:
                inbox.num_tokens_allowed -= 1
                inbox.token_ids.append(token_id)
                self._to_wake.append(inbox)
            else:
                inbox.close(StreamMove.BREAK)
        for slot in message.returned:
            if inbox := inboxes.get(slot):
                inbox.close(StreamMove.RETURN)

    def _wake_or_linger(self, num_tokens: int) -> None:
        if self._linger:
            return
        if num_tokens < LARGE_MESSAGE_TOKENS:
            self._wake()
        else:
            self._linger = asyncio.get_running_loop().call_later(LINGER_S, self._wake)

    def _wake(self) -> None:
        inboxes = self._to_wake
        self._to_wake = []
        self._linger = None
        for inbox in inboxes:
            if inbox.token_ids:  # A reader that was already awake may have taken them.
                inbox.wake()
