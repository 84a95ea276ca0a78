"""Splits an answer's text, as it streams, into reasoning, content and tool calls."""

import enum

from pdmesh.v1.inference_pb2 import GenerateResponse

from ..request import Tools
from .tool_calls import CALL_END, CALL_START, read_call

THINK = "<think>"
END_THINK = "</think>"


class Thinking(enum.Enum):
    OFF = enum.auto()
    OPTIONAL = enum.auto()
    """The answer may begin with THINK."""
    BEGUN = enum.auto()
    """The prompt ended with THINK, so the answer begins as reasoning."""


class _Part(enum.Enum):
    START = enum.auto()
    REASONING = enum.auto()
    CONTENT = enum.auto()
    CALL = enum.auto()


class OutputParser:
    """However the text is cut, the parts are the same. Space around a marker is dropped."""

    def __init__(self, thinking: Thinking, tools: Tools) -> None:
        self._tools = tools
        self._callable = tools.callable
        self._after_reasoning = _Part.CALL if tools.is_forced else _Part.CONTENT
        starts = {Thinking.OPTIONAL: _Part.START, Thinking.BEGUN: _Part.REASONING}
        self._part = starts.get(thinking, self._after_reasoning)
        self._held = ""
        """Text whose part is not certain yet."""
        self._unread: list[str] = []
        """Text after `_held` that settles nothing, and is set aside so that it is read once."""
        self._latest = ""
        """The answer's last few characters, in which a CALL_END may have begun."""
        self._follows_marker = thinking is Thinking.BEGUN
        self._before_call = ""
        """The marker and the space before it, which become content if no valid call follows."""
        self.num_calls = 0

    @property
    def is_complete(self) -> bool:
        """Whether the answer has made the only tool call that it may."""
        return bool(self.num_calls) and not self._tools.is_parallel

    def push(self, text: str, is_last: bool, output: GenerateResponse) -> None:
        """Adds to `output` whatever is now certain."""
        self._unread.append(text)
        recent = self._latest + text
        self._latest = recent[1 - len(CALL_END) :]
        if not (is_last or self._may_settle(text, recent)):
            return
        self._held += "".join(self._unread)
        self._unread.clear()
        while not self.is_complete:
            if self._follows_marker:
                self._held = self._held.lstrip()
                self._follows_marker = not self._held
            if not self._advance(is_last, output):
                return

    def _may_settle(self, text: str, recent: str) -> bool:
        """A call and a run of white space are the two things that are held at any length."""
        if self._part is _Part.CALL:
            return not self._tools.is_forced and CALL_END in recent
        return bool(text.strip()) or not self._held[-1:].isspace()

    def _advance(self, is_last: bool, output: GenerateResponse) -> bool:
        """Reads the held text as the current part. Returns whether another part has begun."""
        match self._part:
            case _Part.START:
                start = self._held.lstrip()
                if start.startswith(THINK):
                    return self._enter(_Part.REASONING, start.removeprefix(THINK))
                if is_last or not THINK.startswith(start):
                    self._part = self._after_reasoning
                    return True
            case _Part.REASONING:
                text, rest = self._up_to(END_THINK, is_last)
                output.reasoning += text.rstrip()
                if rest is not None:
                    return self._enter(self._after_reasoning, rest)
            case _Part.CONTENT if not self._callable:
                output.text += self._held
                self._held = ""
            case _Part.CONTENT:
                text, rest = self._up_to(CALL_START, is_last)
                output.text += text if rest is None else text.rstrip()
                if rest is not None:
                    self._before_call = text[len(text.rstrip()) :] + CALL_START
                    self._part = _Part.CALL
                    self._held = rest
                    return True
            case _Part.CALL:
                return self._read_call(is_last, output)
        return False

    def _enter(self, part: _Part, rest: str) -> bool:
        self._part = part
        self._held = rest
        self._follows_marker = True
        return True

    def _up_to(self, marker: str, is_last: bool) -> tuple[str, str | None]:
        """Returns the held text before the marker, and the text after it.

        Without the marker, it takes the text that can't lead into one, and returns that and None.
        """
        text, found, rest = self._held.partition(marker)
        if found:
            return text, rest
        if not is_last:
            text = _without_partial_marker(text, marker).rstrip()
        self._held = self._held[len(text) :]
        return text, None

    def _read_call(self, is_last: bool, output: GenerateResponse) -> bool:
        """A forced call has no markers, and is the whole answer."""
        body = self._held
        end_marker = ""
        rest = ""
        if not self._tools.is_forced:
            body, end_marker, rest = self._held.partition(CALL_END)
        if not (end_marker or is_last):
            return False
        if call := read_call(body, self._callable):
            call.index = self.num_calls
            self.num_calls += 1
            output.tool_calls.append(call)
            return self._enter(_Part.CONTENT, rest)
        output.text += self._before_call + body + end_marker
        self._part = _Part.CONTENT
        self._held = rest
        return True


def _without_partial_marker(text: str, marker: str) -> str:
    for length in range(len(marker), 0, -1):
        if text.endswith(marker[:length]):
            return text[:-length]
    return text
