"""Builds the gRPC requests from a caller's arguments, which have pdmesh's shapes or OpenAI's."""

import json
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from google.protobuf.message import Message as ProtoMessage
from pydantic import BaseModel, ValidationError

from pdmesh.client.errors import InvalidRequestError
from pdmesh.client.messages import ChatOptions, Message, Options, Prompt
from pdmesh.openai_shapes import (
    FunctionSpec,
    Json,
    RequestMessage,
    ResponseFormat,
    ToolSpec,
    read_tool_choice,
)
from pdmesh.v1 import inference_pb2 as pb

Request = TypeVar("Request", pb.GenerateRequest, pb.TokenizeRequest)

FIELDS_WITHOUT_PRESENCE = ("top_k", "min_p", "presence_penalty", "frequency_penalty")
"""A zero in one of these reads as a field that was left out, unless `explicit_zeros` names it."""


def generate_request(prompts: Sequence[Prompt], n: int, options: Options) -> pb.GenerateRequest:
    if n < 1:
        raise _invalid("n", "must be at least 1")
    given = _given(options, Options)
    if given.get("top_k") == -1:
        given["top_k"] = 0
    if given.keys() >= {"response_format", "json_schema"}:
        raise _invalid("response_format", "it can't be used with json_schema")
    zeros = [name for name in FIELDS_WITHOUT_PRESENCE if given.get(name) == 0]
    return _fill(pb.GenerateRequest(explicit_zeros=zeros), given | _prompts(prompts) | {"n": n})


def tokenize_request(prompt: Prompt, options: ChatOptions) -> pb.TokenizeRequest:
    given = _given(options, ChatOptions)
    given["prompt" if isinstance(prompt, str) else "messages"] = prompt
    return _fill(pb.TokenizeRequest(), given)


def _given(options: Mapping[str, object], known: type) -> Json:
    if unknown := options.keys() - known.__annotations__.keys():
        raise TypeError(f"there is no option {min(unknown)}")
    return {name: value for name, value in options.items() if value is not None}


def _prompts(prompts: Sequence[Prompt]) -> Json:
    if isinstance(prompts, str):
        raise TypeError("prompts is a list of prompts, and not one text")
    if any(isinstance(prompt, Mapping) for prompt in prompts):
        raise _invalid("messages", "a conversation is a list of messages, and not one message")
    if len(prompts) == 1:
        (only,) = prompts
        if isinstance(only, str):
            return {"prompt": only}
        return {"messages" if _is_chat(only) else "token_ids": only}
    if any(map(_is_chat, prompts)):
        raise _invalid("prompts", "a conversation must be the only prompt of its call")
    batch = [{"text" if isinstance(prompt, str) else "token_ids": prompt} for prompt in prompts]
    return {"prompts": batch}


def _is_chat(prompt: Prompt) -> bool:
    return any(isinstance(item, Mapping | BaseModel | ProtoMessage) for item in prompt[:1])


def _fill(request: Request, arguments: Json) -> Request:
    """Sets one argument at a time, so that an error can name the one at fault."""
    for name, value in arguments.items():
        try:
            request.MergeFrom(type(request)(**_fields(name, value)))
        except (TypeError, ValueError, OverflowError) as error:
            raise _invalid(name, error) from None
    return request


def _fields(name: str, value: object) -> Json:
    if name in ENTRY_READERS:
        return {name: _entries(name, value)}
    return OPTION_READERS[name](value) if name in OPTION_READERS else {name: value}


def _entries(name: str, values: Any) -> list[ProtoMessage]:
    if isinstance(values, str | Mapping):
        raise ValueError("must be a list")
    entries = []
    for index, value in enumerate(values):
        try:
            is_ready = isinstance(value, ProtoMessage)
            entries.append(value if is_ready else ENTRY_READERS[name](_as_dict(value)))
        except (TypeError, ValueError) as error:
            raise _invalid(f"{name}[{index}]", error) from None
    return entries


def _invalid(field: str, reason: str | Exception) -> InvalidRequestError:
    if isinstance(reason, ValidationError):
        problem = reason.errors()[0]
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"])
        field += "".join(steps)
        reason = problem["msg"].removeprefix("Value error, ")
    error = InvalidRequestError(f"{field}: {reason}")
    error.field = field
    return error


def _as_dict(value: object) -> Json:
    if isinstance(value, BaseModel):  # The openai package's replies are such objects.
        return value.model_dump(warnings=False)
    if not isinstance(value, Mapping):
        raise ValueError(f"must be a dict, and is {reprlib.repr(value)}")
    return dict(value)


def _as_text(value: object) -> str:
    """The messages carry JSON objects as text."""
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(_as_dict(value))


def _message(given: Json) -> pb.ChatMessage:
    given["tool_calls"] = list(map(_in_openai_shape, given.get("tool_calls") or ()))
    message = RequestMessage.model_validate(given, strict=False)
    if message.prefix:
        raise ValueError("in place of prefix, pass the option continue_final_message")
    # An unknown key is ignored, as clients add their own, unless it may be `content` misspelled.
    unknown = given.keys() - Message.__annotations__.keys()
    if unknown and message.text is None and message.role != "assistant":
        raise ValueError(f"it has no content, and has {min(unknown)}")
    calls = [
        pb.ToolCall(
            id=call.id or "", name=call.function.name, arguments=_as_text(call.function.arguments)
        )
        for call in message.tool_calls or ()
    ]
    return pb.ChatMessage(
        role=message.role,
        content=message.text or "",
        name=message.author or "",
        reasoning=message.thought,
        tool_calls=calls,
        tool_call_id=message.tool_call_id or "",
    )


def _in_openai_shape(call: object) -> Json:
    if isinstance(call, pb.ToolCall):
        call = {"id": call.id, "name": call.name, "arguments": call.arguments}
    fields = _as_dict(call)
    return fields if "function" in fields else {"id": fields.get("id"), "function": fields}


def _tool(given: Json) -> pb.Tool:
    if "name" in given:
        if given.pop("type", "function") != "function":
            raise ValueError("only function tools are supported")
        function = FunctionSpec.model_validate(given, strict=False)
    else:
        function = ToolSpec.model_validate(given, strict=False).function
    return pb.Tool(
        name=function.name,
        description=function.description or "",
        parameters=_as_text(function.parameters),
        strict=bool(function.strict),
    )


def _tool_choice(value: object) -> Json:
    choice = read_tool_choice(value)
    if choice.allowed is None:
        return {"tool_choice": choice.named or choice.mode}
    if not choice.allowed:
        raise ValueError("allowed_tools must list at least one tool")
    return {"tool_choice": choice.mode, "allowed_tools": sorted(choice.allowed)}


def _response_format(value: object) -> Json:
    form = ResponseFormat.model_validate(_as_dict(value), strict=False)
    return {"json_schema": _as_text(form.answer_schema), "strict_schema": form.is_strict}


def _structured_outputs(value: object) -> Json:
    outputs = _as_dict(value)
    if isinstance(outputs.get("choice"), str) or outputs.get("choice") in ([], ()):
        raise ValueError("choice must be a list of at least one text")
    return {"structured_outputs": outputs | {"json": _as_text(outputs.get("json"))}}


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


ENTRY_READERS: dict[str, Callable[[Json], ProtoMessage]] = {"messages": _message, "tools": _tool}
OPTION_READERS: dict[str, Callable[[Any], Json]] = {
    "stop": lambda value: {"stop": _as_list(value)},
    "allowed_tools": lambda value: {"allowed_tools": _as_list(value)},
    "logit_bias": lambda value: {"logit_bias": {int(k): v for k, v in _as_dict(value).items()}},
    "json_schema": lambda value: {"json_schema": _as_text(value)},
    "chat_template_kwargs": lambda value: {"chat_template_kwargs": _as_text(value)},
    "parallel_tool_calls": lambda value: {"single_tool_call": not value},
    "tool_choice": _tool_choice,
    "response_format": _response_format,
    "structured_outputs": _structured_outputs,
}
"""Each returns the request's fields for one option. Any other option is a field as it is."""
