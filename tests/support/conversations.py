"""Conversations as agents replay them, in OpenAI's shape. Every text in them is a `wordN`."""

import itertools
import json
import re

from pdmesh.gateway.request import Chat, Tool, Tools
from pdmesh.gateway.text.messages import template_call, template_message

WORD = re.compile(r"word\d+")
PROPERTIES = {
    "city": {"type": "string", "description": "A city, such as <Zürich>."},
    "days": {"type": "integer", "description": "How many days."},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
FUNCTIONS = [
    {"name": "word900", "description": "Gets the weather & more.", "parameters": SCHEMA},
    {"name": "word901", "description": "Gets the time.", "parameters": SCHEMA, "strict": True},
]


def messages_of(shape):
    """`shape` has a word for each message: a role, or an assistant's parts joined with +.

    The parts are `text`, `thought`, `call` and `cut_call`. `tool` answers the oldest open call.
    """
    words = (f"word{number}" for number in itertools.count())
    call_ids = (f"call{number:05}" for number in itertools.count())
    open_calls = []
    messages = []
    for kind in shape.split():
        if kind in ("system", "developer", "user"):
            messages.append({"role": kind, "content": next(words)})
        elif kind == "tool":
            call_id = open_calls.pop(0)
            messages.append({"role": kind, "content": next(words), "tool_call_id": call_id})
        else:
            messages.append(_answer(kind.split("+"), words, call_ids))
            open_calls = [call["id"] for call in messages[-1].get("tool_calls", [])]
    return messages


def _answer(parts, words, call_ids):
    message = {"role": "assistant", "content": next(words) if "text" in parts else ""}
    if "thought" in parts:
        message["reasoning_content"] = "I should think."
    for part in parts:
        if part.endswith("call"):
            arguments = json.dumps({"city": f"{next(words)} é", "days": 2}, ensure_ascii=False)
            arguments = arguments[:-12] if part == "cut_call" else arguments
            function = {"name": FUNCTIONS[0]["name"], "arguments": arguments}
            call = {"id": next(call_ids), "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
    return message


def chat_of(messages, functions=(), mode="auto", **fields):
    offered = [
        Tool(each["name"], each.get("description"), each.get("parameters"), "strict" in each)
        for each in functions
    ]
    return Chat(list(map(_for_template, messages)), Tools(offered, mode), **fields)


def _for_template(message):
    calls = [
        template_call(call["id"], **call["function"]) for call in message.get("tool_calls", [])
    ]
    return template_message(**message | {"tool_calls": calls})


def words_missing(prompt, *parts):
    return set(WORD.findall(json.dumps(parts))) - set(WORD.findall(prompt))
