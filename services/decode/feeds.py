"""The way out for an answer's tokens: its own call, or a feed that carries many answers at once.

A message costs far more than a token in it. So the middle of an answer moves to its gateway's
feed, and its end comes back to the call. Each side is told where to read next, so order holds.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from pdmesh.errors import invalid
from pdmesh.v1.decode_pb2 import DecodeGenerateRequest, DecodeGenerateResponse, FollowResponse

MAX_UNSENT_TOKENS = 1 << 16
"""Beyond this, answers go back to their calls, which wait for their reader."""
MAX_NAME_CHARACTERS = 64


class Feed:
    def __init__(self) -> None:
        self.slots: list[int] = []
        self.token_ids: list[int] = []
        self.returned: list[int] = []
        self.has_news = asyncio.Event()
        self.is_open = True

    @property
    def has_room(self) -> bool:
        return self.is_open and len(self.slots) + len(self.returned) < MAX_UNSENT_TOKENS

    def end(self) -> None:
        self.is_open = False
        self.has_news.set()

    async def run(self, send: Callable[[FollowResponse], Awaitable[None]]) -> None:
        """What comes while one message is being sent makes up the next."""
        while self.is_open or self.has_news.is_set():
            await self.has_news.wait()
            self.has_news.clear()
            news = FollowResponse(
                slots=self.slots, token_ids=self.token_ids, returned=self.returned
            )
            self.slots, self.token_ids, self.returned = [], [], []
            await send(news)


class Feeds:
    def __init__(self) -> None:
        self.by_name: dict[str, Feed] = {}

    @contextmanager
    def opened(self, name: str) -> Iterator[Feed]:
        if not 0 < len(name) <= MAX_NAME_CHARACTERS or name in self.by_name:
            raise invalid("feed", f"must be new, and have 1 to {MAX_NAME_CHARACTERS} characters")
        feed = self.by_name[name] = Feed()
        try:
            yield feed
        finally:
            self.by_name.pop(name).end()


class Outlet:
    """One answer's. It moves to a feed at most once, and `leave_feed` must follow."""

    def __init__(
        self,
        feeds: Feeds,
        request: DecodeGenerateRequest,
        write: Callable[[DecodeGenerateResponse], Awaitable[None]],
    ) -> None:
        self._feeds = feeds
        self._name = "" if request.sampling.HasField("logprobs") else request.feed
        self._slot = request.feed_slot
        self._write = write
        self._feed: Feed | None = None

    def offer(self, token_id: int) -> bool:
        """Whether a feed has taken the token."""
        if (feed := self._feed) is None or not feed.has_room:
            return False
        feed.slots.append(self._slot)
        feed.token_ids.append(token_id)
        feed.has_news.set()
        return True

    async def send(self, reply: DecodeGenerateResponse, only_tokens_follow: bool = False) -> None:
        self.leave_feed()
        if only_tokens_follow and (feed := self._feeds.by_name.get(self._name)) and feed.has_room:
            self._feed, self._name, reply.continues_on_feed = feed, "", True
        await self._write(reply)

    def leave_feed(self) -> None:
        if feed := self._feed:
            feed.returned.append(self._slot)
            feed.has_news.set()
            self._feed = None
