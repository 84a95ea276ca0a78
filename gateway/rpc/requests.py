"""Translates the Inference service's messages into requests and prompts."""

import uuid
from collections.abc import Iterator
from typing import Any

from google.protobuf.message import Message

from pdmesh.client.requests import FIELDS_WITHOUT_PRESENCE
from pdmesh.errors import invalid
from pdmesh.sampling.params import SamplingParams
from pdmesh.v1 import inference_pb2 as pb

from ..limits import MAX_CONTAINERS, MAX_KEYS, MAX_VALUES, load_object
from ..request import (
    JSON_OBJECT,
    TOOL_MODES,
    Chat,
    Choices,
    Constraint,
    Grammar,
    Json,
    JsonSchema,
    Prompt,
    Regex,
    Request,
    Tool,
    Tools,
    only_constraint,
)
from ..sampling_defaults import SamplingDefaults
from ..text.messages import template_call, template_message

PromptMessage = pb.GenerateRequest | pb.TokenizeRequest
CHAT_FIELDS = (
    "tools",
    "tool_choice",
    "allowed_tools",
    "chat_template_kwargs",
    "continue_final_message",
    "reasoning_effort",
)


def read_request(message: pb.GenerateRequest, tenant: str, defaults: SamplingDefaults) -> Request:
    _check_counts(message)
    prompts, field = read_prompts(message)
    if message.echo and field == "messages":
        raise invalid("echo", "it can't be used with messages")
    constraints = list(_constraints(message))
    constraint_field, constraint = only_constraint(constraints) or ("json_schema", None)
    return Request(
        id=f"gen-{uuid.uuid4().hex}",
        model=message.model,
        prompts=prompts,
        prompt_field=field,
        sampling=_sampling(message, defaults),
        has_own_seed=message.HasField("seed"),
        n=message.n or 1,
        max_tokens=if_set(message, "max_tokens"),
        min_tokens=message.min_tokens,
        stop=list(filter(None, message.stop)),
        stop_token_ids=list(message.stop_token_ids),
        includes_stop=message.include_stop_str_in_output,
        ignore_eos=message.ignore_eos,
        adds_special_tokens=if_set(message, "add_special_tokens"),
        skips_special_tokens=if_set(message, "skip_special_tokens") is not False,
        cache_salt=message.cache_salt,
        echo=message.echo,
        constraint=constraint,
        constraint_field=constraint_field,
        stream_interval=message.stream_interval or None,
        priority=message.priority,
        tenant=tenant,
    )


def if_set(message: Message, field: str) -> Any:
    """Returns the value of an `optional` field, or None if the client left it out."""
    return getattr(message, field) if message.HasField(field) else None


def _sampling(message: pb.GenerateRequest, defaults: SamplingDefaults) -> SamplingParams:
    zeros = set(message.explicit_zeros)
    if not zeros.issubset(FIELDS_WITHOUT_PRESENCE):
        raise invalid("explicit_zeros", f"it may name only {', '.join(FIELDS_WITHOUT_PRESENCE)}")
    given = {name: getattr(message, name) for name in FIELDS_WITHOUT_PRESENCE}
    return defaults.complete(
        temperature=if_set(message, "temperature"),
        top_p=if_set(message, "top_p"),
        seed=if_set(message, "seed"),
        logprobs=if_set(message, "logprobs"),
        repetition_penalty=message.repetition_penalty or None,
        logit_bias=dict(message.logit_bias),
        **{name: value for name, value in given.items() if value or name in zeros},
    )


def _constraints(message: pb.GenerateRequest) -> Iterator[tuple[str, Constraint]]:
    outputs = message.structured_outputs
    field = "structured_outputs"
    for name, text in (("json_schema", message.json_schema), (field, outputs.json)):
        if text:
            yield name, JsonSchema(load_object(text, name), message.strict_schema)
    if outputs.json_object:
        yield field, JSON_OBJECT
    if outputs.choice:
        yield field, Choices(list(outputs.choice))
    if outputs.regex:
        yield field, Regex(outputs.regex)
    if outputs.grammar:
        yield field, Grammar(outputs.grammar)


def _check_counts(message: pb.GenerateRequest) -> None:
    """Holds a message to a JSON body's limits, before its lists are turned into Python's."""
    _check_count("prompts", len(message.prompts), MAX_CONTAINERS)
    _check_count("prompts", sum(len(each.token_ids) for each in message.prompts), MAX_VALUES)
    _check_count("logit_bias", len(message.logit_bias), MAX_KEYS)
    _check_count("structured_outputs", len(message.structured_outputs.choice), MAX_VALUES)
    for field in ("token_ids", "stop", "stop_token_ids", "explicit_zeros"):
        _check_count(field, len(getattr(message, field)), MAX_VALUES)


def _check_count(field: str, count: int, limit: int) -> None:
    if count > limit:
        raise invalid(field, f"it has {count} entries, and a message may have at most {limit}")


def read_prompts(message: PromptMessage) -> tuple[list[Prompt], str]:
    """Returns the prompts, and the name of the field that they came in."""
    field = _prompt_field(message)
    if field == "messages":
        return [_chat(message)], field
    _refuse_chat_fields(message)
    if field == "prompt":
        return [message.prompt], field
    assert isinstance(message, pb.GenerateRequest)
    if field == "token_ids":
        return [list(message.token_ids)], field
    if any(prompt.text and prompt.token_ids for prompt in message.prompts):
        raise invalid("prompts", "each has either text or token_ids")
    return [prompt.text or list(prompt.token_ids) for prompt in message.prompts], field


def _prompt_field(message: PromptMessage) -> str:
    fields: dict[str, object]
    if isinstance(message, pb.TokenizeRequest):
        fields = {"prompt": message.prompt, "messages": message.messages}
    else:
        fields = {
            "prompt": message.prompt,
            "token_ids": message.token_ids,
            "messages": message.messages,
            "prompts": message.prompts,
        }
    given = [name for name, value in fields.items() if value]
    if len(given) != 1:
        raise invalid("prompt", f"set exactly one of {', '.join(fields)}")
    return given[0]


def _refuse_chat_fields(message: PromptMessage) -> None:
    for descriptor, _ in message.ListFields():
        if descriptor.name in CHAT_FIELDS:
            raise invalid(descriptor.name, "it needs messages")


def _optional_object(text: str, field: str) -> Json | None:
    return load_object(text, field) if text else None


def _chat(message: PromptMessage) -> Chat:
    _check_count("messages", len(message.messages), MAX_CONTAINERS)
    num_calls = sum(len(each.tool_calls) for each in message.messages)
    _check_count("messages", len(message.messages) + num_calls, MAX_CONTAINERS)
    _check_count("tools", len(message.tools), MAX_CONTAINERS)
    _check_count("allowed_tools", len(message.allowed_tools), MAX_CONTAINERS)
    tools = _tools(message)
    options = _optional_object(message.chat_template_kwargs, "chat_template_kwargs") or {}
    return Chat(
        [_template_message(each) for each in message.messages],
        tools,
        options,
        adds_generation_prompt=if_set(message, "add_generation_prompt"),
        continues_final_message=message.continue_final_message,
        reasoning_effort=message.reasoning_effort or None,
    )


def _tools(message: PromptMessage) -> Tools:
    offered = []
    for tool in message.tools:
        parameters = _optional_object(tool.parameters, "tools")
        offered.append(Tool(tool.name, tool.description or None, parameters, tool.strict))
    choice = message.tool_choice or "auto"
    mode, named = (choice, None) if choice in TOOL_MODES else ("required", choice)
    is_single = isinstance(message, pb.GenerateRequest) and message.single_tool_call
    return Tools(offered, mode, named, not is_single, frozenset(message.allowed_tools) or None)


def _template_message(message: pb.ChatMessage) -> Json:
    calls = [template_call(call.id, call.name, call.arguments) for call in message.tool_calls]
    return template_message(
        message.role,
        message.content,
        name=message.name,
        reasoning_content=message.reasoning,
        tool_calls=calls,
        tool_call_id=message.tool_call_id,
    )
