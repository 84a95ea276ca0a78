"""Writes each kind of a reply's content block, whole or as the parts of its events."""

from abc import ABC, abstractmethod

import orjson
import pydantic_core

from pdmesh.errors import RequestError

from ..limits import load_object
from ..request import Json
from .signatures import PLAIN_SIGNATURE, signature_with

INVALID_JSON_KEY = "INVALID_JSON"
"""A call's input must be an object, so arguments that aren't one are given as text under this."""


class ReplyBlock(ABC):
    """`is_cut_off` means that the answer ended within the block, before the model was done."""

    is_held = False
    """Whether a stream has the block's text only in its closing deltas, and not as it comes."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        """The text so far, unless it is being streamed."""

    @abstractmethod
    def opening(self) -> Json: ...

    @abstractmethod
    def delta(self, text: str) -> Json: ...

    def closing_deltas(self, is_cut_off: bool) -> list[Json]:
        return []

    @abstractmethod
    def whole(self, is_cut_off: bool) -> Json: ...


class TextBlock(ReplyBlock):
    def opening(self) -> Json:
        return {"type": "text", "text": ""}

    def delta(self, text: str) -> Json:
        return {"type": "text_delta", "text": text}

    def whole(self, is_cut_off: bool) -> Json:
        return self.opening() | {"text": "".join(self.pieces)}


class ThinkingBlock(ReplyBlock):
    def __init__(self, is_omitted: bool) -> None:
        super().__init__()
        self.is_held = is_omitted

    def opening(self) -> Json:
        return {"type": "thinking", "thinking": "", "signature": ""}

    def delta(self, text: str) -> Json:
        return {"type": "thinking_delta", "thinking": text}

    def closing_deltas(self, is_cut_off: bool) -> list[Json]:
        return [{"type": "signature_delta", "signature": self._signature()}]

    def whole(self, is_cut_off: bool) -> Json:
        shown = "" if self.is_held else "".join(self.pieces)
        return self.opening() | {"thinking": shown, "signature": self._signature()}

    def _signature(self) -> str:
        return signature_with("".join(self.pieces)) if self.is_held else PLAIN_SIGNATURE


class ToolUseBlock(ReplyBlock):
    def __init__(self, call_id: str, name: str, is_held: bool) -> None:
        super().__init__()
        self._call_id = call_id
        self._name = name
        self.is_held = is_held

    def opening(self) -> Json:
        return {"type": "tool_use", "id": self._call_id, "name": self._name, "input": {}}

    def delta(self, text: str) -> Json:
        return {"type": "input_json_delta", "partial_json": text}

    def closing_deltas(self, is_cut_off: bool) -> list[Json]:
        return [self.delta(self._input_text(is_cut_off))] if self.is_held else []

    def whole(self, is_cut_off: bool) -> Json:
        """The input goes out as the model wrote it, so that no number in it is rounded."""
        return self.opening() | {"input": orjson.Fragment(self._input_text(is_cut_off))}

    def _input_text(self, is_cut_off: bool) -> str:
        arguments = "".join(self.pieces)
        try:
            text = _finished_values(arguments) if is_cut_off else arguments
            load_object(text)
        except (ValueError, RequestError):
            return orjson.dumps({INVALID_JSON_KEY: arguments}).decode()
        return text


def _finished_values(arguments: str) -> str:
    """Closes JSON that was cut off, as the `anthropic` package does when it reads a stream."""
    values = pydantic_core.from_json(arguments or "{}", allow_partial=True)
    return pydantic_core.to_json(values).decode()
