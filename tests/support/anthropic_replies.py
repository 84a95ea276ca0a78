"""Reads Messages API replies, and holds them strictly to the `anthropic` package's types."""

import json
import re

from anthropic.lib.streaming._messages import accumulate_event
from anthropic.types import Message, RawMessageStreamEvent
from anthropic.types.shared import ErrorResponse
from pydantic import BaseModel, TypeAdapter

EVENT = TypeAdapter(RawMessageStreamEvent)
EVENT_ORDER = re.compile(
    "message_start (content_block_start (content_block_delta )+content_block_stop )*"
    "message_delta message_stop"
)


def _unknown_fields(value):
    """The package's models keep the fields that they don't know, and don't refuse them."""
    if isinstance(value, list):
        return [name for item in value for name in _unknown_fields(item)]
    if not isinstance(value, BaseModel):
        return []
    return [*value.model_extra, *_unknown_fields(list(vars(value).values()))]


def validated(schema, text):
    adapter = schema if isinstance(schema, TypeAdapter) else TypeAdapter(schema)
    value = adapter.validate_json(text, strict=True)
    assert _unknown_fields(value) == []
    return value


def message_of(text):
    return validated(Message, text)


def error_of(text):
    return validated(ErrorResponse, text).error


def events_of(stream):
    """Returns the events in a stream's text. Each must be named after its type."""
    assert stream.endswith("\n\n")
    events = []
    for event in stream.split("\n\n")[:-1]:
        name, data = re.fullmatch("event: (.*)\ndata: (.*)", event).groups()
        assert json.loads(data)["type"] == name
        events.append(validated(ErrorResponse if name == "error" else EVENT, data))
    return events


def accumulated(events):
    """Returns the message that the package makes of a whole stream's events."""
    assert EVENT_ORDER.fullmatch(" ".join(event.type for event in events))
    message = None
    buffers = {}
    for event in events:
        message = accumulate_event(event=event, current_snapshot=message, json_bufs=buffers)
        if event.type.startswith("content_block"):
            assert event.index == len(message.content) - 1
    return message


def comparable(message):
    """Returns the message's fields without the ids, which differ from one reply to the next."""
    ids = {"id": True, "content": {"__all__": {"id"}}}
    return message.model_dump(exclude=ids, exclude_none=True)
