"""The ways to reshape a conversation for a template that can't show it as it is.

A rewrite loses no text, call or result, changes no message in place, and takes linear time.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby
from typing import Self

from ..request import Json, Tool
from .messages import arguments_text
from .parsers.model_format import ModelFormat

THOUGHT = "reasoning_content"
INSTRUCTION_ROLES = ("system", "developer")
FILLER = " "
"""This is the text of a turn that only a template needs. Some templates refuse an empty one."""
MALFORMED_ARGUMENTS = "malformed_arguments"
AFTER_RESULTS = "If that is all you need, answer my question in plain words."
"""A model that was never trained on results, such as SmolLM2, would otherwise repeat its call."""


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Json]
    tools: Sequence[Json] | None
    format: ModelFormat

    def with_messages(self, messages: Iterable[Json]) -> Self:
        return replace(self, messages=list(messages))

    def with_functions(self, change: Callable[[Json], Json]) -> Self:
        """Changes the name and arguments of each earlier call."""
        return self.with_calls(lambda call: call | {"function": change(call["function"])})

    def with_calls(self, change: Callable[[Json], Json]) -> Self:
        return self.with_messages(
            each | {"tool_calls": list(map(change, calls))} if (calls := _calls(each)) else each
            for each in self.messages
        )

    def rewritten(self, rewrites: Collection["Rewrite"]) -> "Conversation":
        conversation: Conversation = self
        for rewrite in ORDER:
            if rewrite in rewrites:
                conversation = rewrite(conversation)
        return conversation


Rewrite = Callable[[Conversation], Conversation]


def template_tool(tool: Tool) -> Json:
    fields = {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.parameters,
        "strict": tool.is_strict if tool.is_strict or "strict" in tool.written_keys else None,
    }
    names = [name for name in (*tool.written_keys, *fields) if fields.get(name) is not None]
    function = {name: fields[name] for name in names}
    return {"type": "function", "function": function}


# Roles


def developer_as_system(chat: Conversation) -> Conversation:
    return chat.with_messages(_renamed(each, "developer", "system") for each in chat.messages)


def one_system_message(chat: Conversation) -> Conversation:
    return chat.with_messages(_merged(chat.messages, ["system"]))


def later_system_as_user(chat: Conversation) -> Conversation:
    """It stays in its place, so that the prompt before it stays cached."""
    start = _num_instructions(chat.messages)
    later = [_renamed(each, "system", "user") for each in chat.messages[start:]]
    return chat.with_messages([*chat.messages[:start], *later])


def system_as_user(chat: Conversation) -> Conversation:
    messages = [_renamed(each, "system", "user") for each in chat.messages]
    return chat.with_messages(_merged(messages, ["user"]))


def merged_turns(chat: Conversation) -> Conversation:
    return chat.with_messages(_merged(chat.messages, ["user", "assistant"]))


def opened_by_user(chat: Conversation) -> Conversation:
    start = _num_instructions(chat.messages)
    turns = chat.messages[start:]
    if turns and turns[0]["role"] == "user":
        return chat
    return chat.with_messages([*chat.messages[:start], {"role": "user", "content": FILLER}, *turns])


def answered_before_user(chat: Conversation) -> Conversation:
    """Some templates take no user's message straight after calls or their results."""
    messages: list[Json] = []
    for message in chat.messages:
        is_in_loop = messages and (messages[-1]["role"] == "tool" or _calls(messages[-1]))
        if message["role"] == "user" and is_in_loop:
            messages.append({"role": "assistant", "content": FILLER})
        messages.append(message)
    return chat.with_messages(messages)


def filled_empty_answers(chat: Conversation) -> Conversation:
    def filled(message: Json) -> Json:
        is_empty = message["role"] == "assistant" and not (message["content"] or _calls(message))
        return message | {"content": FILLER} if is_empty else message

    return chat.with_messages(map(filled, chat.messages))


def content_as_parts(chat: Conversation) -> Conversation:
    """The templates of some vision models show no plain string."""
    return chat.with_messages(
        each | {"content": [{"type": "text", "text": each["content"]}]} for each in chat.messages
    )


# Thoughts


def thoughts_by_every_name(chat: Conversation) -> Conversation:
    return chat.with_messages(
        each | dict.fromkeys(["thinking", "reasoning"], each[THOUGHT]) if THOUGHT in each else each
        for each in chat.messages
    )


def blank_thoughts(chat: Conversation) -> Conversation:
    """Some templates refuse an answer that has no field for its thought."""
    return chat.with_messages(
        {THOUGHT: ""} | each if each["role"] == "assistant" else each for each in chat.messages
    )


def thoughts_in_text(chat: Conversation) -> Conversation:
    """Puts each thought back where the model wrote it."""
    reasoning = chat.format.reasoning

    def joined(message: Json) -> Json:
        if reasoning is None or THOUGHT not in message:
            return message
        text = reasoning.write(message[THOUGHT], message["content"])
        return _without(message, THOUGHT) | {"content": text}

    return chat.with_messages(map(joined, chat.messages))


# Calls and results


def acceptable_call_ids(chat: Conversation) -> Conversation:
    convert = chat.format.calls.template_call_id
    chat = chat.with_calls(lambda call: call | {"id": convert(call["id"])})

    def converted(message: Json) -> Json:
        if message["role"] == "tool" and (call_id := convert(message.get("tool_call_id", ""))):
            return message | {"tool_call_id": call_id}
        return message

    return chat.with_messages(map(converted, chat.messages))


def results_in_call_order(chat: Conversation) -> Conversation:
    """Where a prompt has no ids, only its place tells which call a result belongs to."""
    messages = []
    for message, results in _exchanges(chat.messages):
        messages.append(message)
        if results:
            messages += chain.from_iterable(_results_by_call(message, results))
    return chat.with_messages(messages)


def named_results(chat: Conversation) -> Conversation:
    messages = []
    for message, results in _exchanges(chat.messages):
        names = {call["id"]: call["function"]["name"] for call in _calls(message)}
        messages.append(message)
        messages += [
            {"name": names.get(each.get("tool_call_id", ""), "")} | each for each in results
        ]
    return chat.with_messages(messages)


def one_call_a_turn(chat: Conversation) -> Conversation:
    messages = []
    for message, results in _exchanges(chat.messages):
        calls = _calls(message)
        if len(calls) <= 1:
            messages += [message, *results]
            continue
        turn = message
        for call, own_results in zip(calls, _results_by_call(message, results), strict=True):
            messages += [turn | {"tool_calls": [call]}, *own_results]
            turn = {"role": "assistant", "content": ""}
    return chat.with_messages(messages)


def text_before_calls(chat: Conversation) -> Conversation:
    messages = []
    for message in chat.messages:
        if message["content"] and (calls := _calls(message)):
            messages.append(_without(message, "tool_calls"))
            messages.append({"role": "assistant", "content": "", "tool_calls": calls})
        else:
            messages.append(message)
    return chat.with_messages(messages)


def arguments_as_objects(chat: Conversation) -> Conversation:
    return chat.with_functions(_with_object)


def arguments_as_text(chat: Conversation) -> Conversation:
    return chat.with_functions(lambda each: each | {"arguments": arguments_text(each["arguments"])})


def calls_as_text(chat: Conversation) -> Conversation:
    def written(message: Json) -> Json:
        if not (calls := _calls(message)):
            return message
        text = chat.format.calls.write_calls([_with_object(call["function"]) for call in calls])
        content = _joined([message["content"], text], "\n")
        return _without(message, "tool_calls") | {"content": content}

    return chat.with_messages(map(written, chat.messages))


def results_as_text(chat: Conversation) -> Conversation:
    messages: list[Json] = []
    for is_result, group in groupby(chat.messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in group)
            messages.append({"role": "user", "content": "\n".join([*results, AFTER_RESULTS])})
        else:
            messages += group
    return chat.with_messages(messages)


# Tools


def complete_tools(chat: Conversation) -> Conversation:
    """Some templates need a list even without tools, and every field in each tool."""
    blanks = {"description": "", "parameters": {"type": "object", "properties": {}}}
    tools = []
    for tool in chat.tools or []:
        function = tool["function"]
        tools.append(tool | {"function": function | blanks | function})
    return replace(chat, tools=tools)


def tools_as_text(chat: Conversation) -> Conversation:
    if not chat.tools:
        return chat
    functions = [_without(tool["function"], "strict") for tool in chat.tools]
    text = chat.format.calls.describe_tools(functions)
    first, *others = chat.messages
    if first["role"] in INSTRUCTION_ROLES:
        messages = [first | {"content": _joined([first["content"], text])}, *others]
    else:
        messages = [{"role": "system", "content": text}, first, *others]
    return replace(chat, messages=messages, tools=None)


ORDER: tuple[Rewrite, ...] = (
    developer_as_system,
    thoughts_in_text,
    results_in_call_order,
    named_results,
    one_call_a_turn,
    calls_as_text,
    results_as_text,
    tools_as_text,
    complete_tools,
    one_system_message,
    later_system_as_user,
    system_as_user,
    merged_turns,
    text_before_calls,
    filled_empty_answers,
    answered_before_user,
    opened_by_user,
    arguments_as_objects,
    arguments_as_text,
    acceptable_call_ids,
    blank_thoughts,
    thoughts_by_every_name,
    content_as_parts,
)
"""Each rewrite comes after those that can make the shape that it mends."""


def _calls(message: Json) -> Sequence[Json]:
    return message.get("tool_calls") or ()


def _without(fields: Json, key: str) -> Json:
    return {name: value for name, value in fields.items() if name != key}


def _joined(texts: Iterable[str], separator: str = "\n\n") -> str:
    return separator.join(filter(None, texts))


def _renamed(message: Json, role: str, new_role: str) -> Json:
    return message | {"role": new_role} if message["role"] == role else message


def _num_instructions(messages: Sequence[Json]) -> int:
    """Counts the system and developer messages that open a conversation."""
    turns = (at for at, each in enumerate(messages) if each["role"] not in INSTRUCTION_ROLES)
    return next(turns, len(messages))


def _with_object(function: Json) -> Json:
    arguments = function["arguments"]
    if isinstance(arguments, str):
        return function | {"arguments": {MALFORMED_ARGUMENTS: arguments}}
    return function


def _merged(messages: Sequence[Json], roles: Collection[str]) -> Iterator[Json]:
    """Joins the neighbours that have one of these roles."""
    for role, neighbours in groupby(messages, lambda message: message["role"]):
        group = list(neighbours)
        if role not in roles or len(group) == 1:
            yield from group
            continue
        extras = {
            THOUGHT: _joined(each.get(THOUGHT, "") for each in group),
            "tool_calls": [call for each in group for call in _calls(each)],
        }
        merged = {"role": role, "content": _joined(each["content"] for each in group)}
        yield merged | {name: value for name, value in extras.items() if value}


def _exchanges(messages: Sequence[Json]) -> list[tuple[Json, list[Json]]]:
    """Pairs each message with the results that follow it, if it has calls."""
    exchanges: list[tuple[Json, list[Json]]] = []
    for message in messages:
        if message["role"] == "tool" and exchanges and _calls(exchanges[-1][0]):
            exchanges[-1][1].append(message)
        else:
            exchanges.append((message, []))
    return exchanges


def _results_by_call(message: Json, results: Sequence[Json]) -> list[list[Json]]:
    """Unless the ids tell the calls apart and every result has one, results go by their places."""
    calls = _calls(message)
    places = {call["id"]: place for place, call in enumerate(calls)}
    has_ids = len(places) == len(calls) and all(
        each.get("tool_call_id") in places for each in results
    )
    by_call: list[list[Json]] = [[] for _ in calls]
    for place, result in enumerate(results):
        own_place = places[result["tool_call_id"]] if has_ids else min(place, len(calls) - 1)
        by_call[own_place].append(result)
    return by_call
