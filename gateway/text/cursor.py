"""Lets a parser read text that is still arriving as if all of it were there.

A parser is a generator. It reads with `yield from`, and is suspended whenever the text so far
can't settle a read. So however an answer is cut into pieces, the parser takes the same path, and
looks at each character about once.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

from .markers import Markers, any_of

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Sink = Callable[[str], object]

SPACE = re.compile(r"\s*")


class Cursor:
    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self._text = ""
        self._position = 0
        self.has_ended = False
        """Whether all of the text has arrived."""
        self.was_cut_short = False
        """Whether a read has met the end of the text."""
        self.taken: list[str] | None = None
        """While this is a list, it gets all the text that is read."""

    def feed(self, text: str, is_last: bool) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0
        self.has_ended = is_last

    def peek(self, *options: str) -> Reading[str | None]:
        """Returns the option that comes next, if any does, and reads nothing."""
        encoded = list(map(self.markers.encode, options))
        while True:
            ahead = self._text[self._position : self._position + max(map(len, encoded))]
            for option, spelling in zip(options, encoded, strict=True):
                if ahead.startswith(spelling):
                    return option
            if not any(spelling.startswith(ahead) for spelling in encoded):
                return None
            if not (yield from self._more()):
                return None

    def skip(self, *options: str) -> Reading[str | None]:
        """Reads the option that comes next, if any does, and returns it."""
        option = yield from self.peek(*options)
        if option is not None:
            self._take(self._position + len(self.markers.encode(option)))
        return option

    def take_one(self) -> Reading[str]:
        """Returns the next character, or nothing at the end."""
        while self._position == len(self._text):
            if not (yield from self._more()):
                return ""
        return self._take(self._position + 1)

    def take_run(self, run: re.Pattern[str] = SPACE) -> Reading[str]:
        """Returns the longest run of the pattern's characters, which may be empty."""
        parts = []
        while True:
            match = run.match(self._text, self._position)
            assert match is not None
            parts.append(self._take(match.end()))
            if self._position < len(self._text) or not (yield from self._more()):
                return "".join(parts)

    def until(self, sink: Sink, *markers: str) -> Reading[str | None]:
        """Gives `sink` the text before the first marker as it comes, and returns that marker.

        The marker itself is left unread. If none comes, all the text is given, and None returned.
        """
        encoded = tuple(map(self.markers.encode, markers))
        while True:
            match = _marker_pattern(encoded, self.has_ended).search(self._text, self._position)
            end = match.start() if match else len(self._text)
            if end > self._position:
                sink(self._take(end))
            if match and match.lastgroup == "whole":
                return markers[encoded.index(match[0])]
            if self.has_ended:
                self.was_cut_short = True
                return None
            yield

    def _more(self) -> Reading[bool]:
        """Waits for more text, and returns False if there will be none."""
        if self.has_ended:
            self.was_cut_short = True
            return False
        yield
        return True

    def _take(self, end: int) -> str:
        text = self._text[self._position : end]
        self._position = end
        if self.taken is not None:
            self.taken.append(text)
        return text


@functools.cache
def _marker_pattern(markers: tuple[str, ...], has_ended: bool) -> re.Pattern[str]:
    """Matches a marker or, while more may come, the beginning of one at the end of the text."""
    options = [f"(?P<whole>{any_of(markers)})"]
    if not has_ended:
        beginnings = {marker[:length] for marker in markers for length in range(1, len(marker))}
        options.insert(0, rf"(?:{any_of(beginnings)})\Z")
    return re.compile("|".join(options))


def discard(text: str) -> None:
    """It is the sink for text that nobody needs."""


class TrimmedText:
    """Passes text on, but holds white space at its end, since a marker after it drops it."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._space: list[str] = []

    def write(self, text: str) -> None:
        if body := text.rstrip():
            self.flush()
            self._sink(body)
        if len(body) < len(text):
            self._space.append(text[len(body) :])

    def flush(self) -> None:
        if self._space:
            self._sink("".join(self._space))
            self._space.clear()

    def drop_space(self) -> None:
        self._space.clear()
