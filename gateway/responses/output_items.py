"""The items of a response's output, and the events that begin, extend and end each of them."""

import uuid
from abc import ABC, abstractmethod
from typing import ClassVar

import orjson

from ..request import Json


class OutputItem(ABC):
    id_prefix: ClassVar[str]

    def __init__(self, index: int) -> None:
        self.status = "in_progress"
        self._id = f"{self.id_prefix}_{uuid.uuid4().hex}"
        self._index = index
        self._text = bytearray()
        """The text so far, in UTF-8. For a call, it is the arguments."""

    @abstractmethod
    def to_json(self) -> Json: ...

    @abstractmethod
    def begin(self) -> list[Json]: ...

    @abstractmethod
    def _delta_event(self, text: str) -> Json: ...

    @abstractmethod
    def _done_events(self) -> list[Json]: ...

    def extend(self, text: str) -> Json:
        self._text += text.encode()
        return self._delta_event(text)

    def end(self, status: str) -> list[Json]:
        self.status = status
        return [*self._done_events(), self._item_event("done", self.to_json())]

    def _item_event(self, stage: str, item: Json) -> Json:
        return {"type": f"response.output_item.{stage}", "output_index": self._index, "item": item}

    def _event(self, name: str, /, **fields: object) -> Json:
        place = {"item_id": self._id, "output_index": self._index}
        return {"type": f"response.{name}", **place, **fields}


class FunctionCallItem(OutputItem):
    id_prefix = "fc"

    def __init__(self, index: int, call_id: str, name: str, namespace: str | None) -> None:
        """With a namespace, `name` is the qualified one that the model wrote."""
        super().__init__(index)
        self._header = {"type": "function_call", "id": self._id, "call_id": call_id, "name": name}
        if namespace:
            self._header |= {"namespace": namespace, "name": name.removeprefix(f"{namespace}.")}

    def to_json(self) -> Json:
        return self._header | {"arguments": self._text.decode(), "status": self.status}

    def begin(self) -> list[Json]:
        return [self._item_event("added", self.to_json())]

    def _delta_event(self, text: str) -> Json:
        return self._event("function_call_arguments.delta", delta=text)

    def _done_events(self) -> list[Json]:
        fields = {"name": self._header["name"], "arguments": self._text.decode()}
        return [self._event("function_call_arguments.done", **fields)]


class _ItemWithPart(OutputItem):
    """It has all its text in one part."""

    parts_key: ClassVar[str] = "content"
    part_type: ClassVar[str]
    part_event: ClassVar[str] = "content_part"
    text_event: ClassVar[str]

    @abstractmethod
    def _without_part(self) -> Json: ...

    def to_json(self) -> Json:
        return self._without_part() | {self.parts_key: [self._part()]}

    def begin(self) -> list[Json]:
        added = self._part_event(f"{self.part_event}.added", part=self._part())
        return [self._item_event("added", self._without_part()), added]

    def _delta_event(self, text: str) -> Json:
        return self._part_event(f"{self.text_event}.delta", delta=text)

    def _done_events(self) -> list[Json]:
        part = self._part()
        texts = {key: part[key] for key in ("text", "logprobs") if key in part}
        return [
            self._part_event(f"{self.text_event}.done", **texts),
            self._part_event(f"{self.part_event}.done", part=part),
        ]

    def _part(self) -> Json:
        return {"type": self.part_type, "text": self._text.decode()}

    def _part_event(self, name: str, **fields: object) -> Json:
        return self._event(name, **{f"{self.parts_key}_index": 0}, **fields)


class MessageItem(_ItemWithPart):
    id_prefix = "msg"
    part_type = "output_text"
    text_event = "output_text"

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._logprobs: list[bytes] = []
        """Each token's entry, as JSON. As objects they would take ten times the memory."""

    def extend_with_logprobs(self, text: str, logprobs: list[bytes]) -> Json:
        self._logprobs += logprobs
        return self.extend(text) | {"logprobs": _json_list(logprobs)}

    def _without_part(self) -> Json:
        message = {"type": "message", "id": self._id, "role": "assistant"}
        return message | {"status": self.status, "content": []}

    def _part(self) -> Json:
        return super()._part() | {"annotations": [], "logprobs": _json_list(self._logprobs)}


class ReasoningItem(_ItemWithPart):
    id_prefix = "rs"
    part_type = "reasoning_text"
    text_event = "reasoning_text"

    def _without_part(self) -> Json:
        reasoning = {"type": "reasoning", "id": self._id, "status": self.status}
        return reasoning | {"summary": [], "content": []}


class SummaryItem(ReasoningItem):
    """It has the whole thought as its summary, which is all that some clients show."""

    parts_key = "summary"
    part_type = "summary_text"
    part_event = "reasoning_summary_part"
    text_event = "reasoning_summary_text"


def _json_list(entries: list[bytes]) -> orjson.Fragment:
    return orjson.Fragment(b"[%b]" % b",".join(entries))
