"""A decode worker's feed, in which one message brings the next token of many answers."""

import asyncio
import itertools
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import grpc

from pdmesh.v1.decode_pb2 import FollowRequest, FollowResponse
from pdmesh.v1.decode_pb2_grpc import DecodeStub

LARGE_MESSAGE_TOKENS = 256
LINGER_S = 0.002
"""After a large message, readers wait this long for any messages that have queued behind it.

Otherwise a gateway that is behind would still make a write for each token, and never catch up.
"""


class Slot:
    """One attempt's tokens that have come by the feed, and have not been read."""

    def __init__(self, number: int, max_tokens: int) -> None:
        self.number = number
        self.token_ids: deque[int] = deque()
        self.room = max_tokens
        self.has_ended = False
        self.is_whole = False
        """Whether it ended with nothing missing, so that the rest is on the attempt's call."""
        self._reader: asyncio.Future[None] | None = None

    def wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    def end(self, is_whole: bool) -> None:
        if not self.has_ended:
            self.has_ended, self.is_whole = True, is_whole
            self.wake()

    async def next(self) -> int | None:
        if not (self.token_ids or self.has_ended):
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        return self.token_ids.popleft() if self.token_ids else None


class Feed:
    """It lasts for as long as its call does, which ends with the channel at the latest."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self.name = uuid.uuid4().hex
        self._slots: dict[int, Slot] = {}
        self._numbers = itertools.count()
        self._unwoken: list[Slot] = []
        self._linger: asyncio.TimerHandle | None = None
        self._task = asyncio.create_task(self._follow(channel))

    @property
    def is_open(self) -> bool:
        return not self._task.done()

    @contextmanager
    def slot(self, max_tokens: int) -> Iterator[Slot]:
        number = next(self._numbers)
        self._slots[number] = Slot(number, max_tokens)
        try:
            yield self._slots[number]
        finally:
            del self._slots[number]

    async def _follow(self, channel: grpc.aio.Channel) -> None:
        try:
            with suppress(grpc.RpcError, grpc.aio.UsageError):
                async for news in DecodeStub(channel).Follow(FollowRequest(feed=self.name)):
                    self._deal(news)
        finally:
            for slot in self._slots.values():
                slot.end(is_whole=False)

    def _deal(self, news: FollowResponse) -> None:
        slots = self._slots
        if len(news.slots) != len(news.token_ids):
            for each in slots.values():
                each.end(is_whole=False)
        for number, token_id in zip(news.slots, news.token_ids, strict=False):
            if (slot := slots.get(number)) is None or slot.has_ended:
                continue
            if slot.room:
                slot.room -= 1
                slot.token_ids.append(token_id)
                self._unwoken.append(slot)
            else:
                slot.end(is_whole=False)
        for number in news.returned:
            if slot := slots.get(number):
                slot.end(is_whole=True)
        if self._linger:
            return
        if len(news.slots) < LARGE_MESSAGE_TOKENS:
            self._wake()
        else:
            self._linger = asyncio.get_running_loop().call_later(LINGER_S, self._wake)

    def _wake(self) -> None:
        slots, self._unwoken, self._linger = self._unwoken, [], None
        for slot in slots:
            if slot.token_ids:  # Or its reader was awake, and has taken them.
                slot.wake()
