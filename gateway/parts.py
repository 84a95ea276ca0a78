"""Splits an answer's text, as it streams, into reasoning, content and tool calls."""

import enum

from pdmesh.v1.inference_pb2 import GenerateResponse

from .request import Tools
from .tool_calls import CLOSE, OPEN, read_call

THINK, END_THINK = "<think>", "</think>"


class Thinking(enum.Enum):
    OFF = enum.auto()
    OPTIONAL = enum.auto()
    """The answer may begin with THINK."""
    BEGUN = enum.auto()
    """The prompt ended with it."""


class _Part(enum.Enum):
    START = enum.auto()
    REASONING = enum.auto()
    CONTENT = enum.auto()
    CALL = enum.auto()


class Parts:
    """However the text is cut, the parts are the same. Space around a marker is dropped."""

    def __init__(self, thinking: Thinking, tools: Tools) -> None:
        self._tools = tools
        self._callable = tools.callable
        self._after_reasoning = _Part.CALL if tools.is_forced else _Part.CONTENT
        starts = {Thinking.OPTIONAL: _Part.START, Thinking.BEGUN: _Part.REASONING}
        self._part = starts.get(thinking, self._after_reasoning)
        self._held = ""
        self._follows_marker = thinking is Thinking.BEGUN
        self._before_call = ""
        """What must be given back if this turns out to be no call."""
        self.num_calls = 0

    @property
    def is_complete(self) -> bool:
        return bool(self.num_calls) and not self._tools.is_parallel

    def push(self, text: str, last: bool, piece: GenerateResponse) -> None:
        """Adds to `piece` whatever is now certain."""
        self._held += text
        while not self.is_complete:
            if self._follows_marker:
                self._held = self._held.lstrip()
                self._follows_marker = not self._held
            if not self._advance(last, piece):
                return

    def _advance(self, last: bool, piece: GenerateResponse) -> bool:
        """True if it has passed into another part."""
        match self._part:
            case _Part.START:
                start = self._held.lstrip()
                if start.startswith(THINK):
                    return self._enter(_Part.REASONING, start.removeprefix(THINK))
                if last or not THINK.startswith(start):
                    self._part = self._after_reasoning
                    return True
            case _Part.REASONING:
                text, rest = self._up_to(END_THINK, last)
                piece.reasoning += text.rstrip()
                if rest is not None:
                    return self._enter(self._after_reasoning, rest)
            case _Part.CONTENT if not self._callable:
                piece.text += self._held
                self._held = ""
            case _Part.CONTENT:
                text, rest = self._up_to(OPEN, last)
                piece.text += text if rest is None else text.rstrip()
                if rest is not None:
                    self._before_call = text[len(text.rstrip()) :] + OPEN
                    self._part, self._held = _Part.CALL, rest
                    return True
            case _Part.CALL:
                return self._read_call(last, piece)
        return False

    def _enter(self, part: _Part, rest: str) -> bool:
        self._part, self._held, self._follows_marker = part, rest, True
        return True

    def _up_to(self, marker: str, last: bool) -> tuple[str, str | None]:
        """The text before the marker and that after it; or what can't be its start, and None."""
        text, found, rest = self._held.partition(marker)
        if found:
            return text, rest
        if not last:
            begun = next((n for n in range(len(marker), 0, -1) if text.endswith(marker[:n])), 0)
            text = text[: len(text) - begun].rstrip()
        self._held = self._held[len(text) :]
        return text, None

    def _read_call(self, last: bool, piece: GenerateResponse) -> bool:
        """A forced call has no markers, and is the whole answer."""
        is_forced = self._tools.is_forced
        body, end, rest = (self._held, "", "") if is_forced else self._held.partition(CLOSE)
        if not (end or last):
            return False
        if call := read_call(body, self._callable):
            call.index, self.num_calls = self.num_calls, self.num_calls + 1
            piece.tool_calls.append(call)
            return self._enter(_Part.CONTENT, rest)
        piece.text += self._before_call + body + end
        self._part, self._held = _Part.CONTENT, rest
        return True
