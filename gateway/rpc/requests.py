"""Translates the Inference service's messages into requests and prompts."""

import uuid

from pdmesh.errors import invalid
from pdmesh.v1 import inference_pb2 as pb

from ..limits import MAX_CONTAINERS, MAX_KEYS, MAX_VALUES, load_object
from ..request import (
    TOOL_MODES,
    Chat,
    Json,
    JsonSchema,
    Prompt,
    Request,
    Tool,
    Tools,
)
from ..sampling_defaults import SamplingDefaults
from ..text.messages import template_call, template_message

PromptMessage = pb.GenerateRequest | pb.TokenizeRequest


def read_request(message: pb.GenerateRequest, tenant: str, defaults: SamplingDefaults) -> Request:
    _check_counts(message)
    prompts, field = read_prompts(message)
    if message.echo and field == "messages":
        raise invalid("echo", "it can't be used with messages")
    schema = _optional_object(message.json_schema, "json_schema")
    return Request(
        id=f"gen-{uuid.uuid4().hex}",
        model=message.model,
        prompts=prompts,
        prompt_field=field,
        sampling=defaults.complete(
            temperature=message.temperature if message.HasField("temperature") else 1.0,
            top_k=message.top_k,
            top_p=message.top_p if message.HasField("top_p") else 1.0,
            seed=message.seed if message.HasField("seed") else None,
            logprobs=message.logprobs if message.HasField("logprobs") else None,
            min_p=message.min_p,
            presence_penalty=message.presence_penalty,
            frequency_penalty=message.frequency_penalty,
            repetition_penalty=message.repetition_penalty or 1.0,
            logit_bias=dict(message.logit_bias),
        ),
        has_own_seed=message.HasField("seed"),
        n=message.n or 1,
        max_tokens=message.max_tokens if message.HasField("max_tokens") else None,
        stop=list(message.stop),
        stop_token_ids=list(message.stop_token_ids),
        ignore_eos=message.ignore_eos,
        cache_salt=message.cache_salt,
        echo=message.echo,
        constraint=None if schema is None else JsonSchema(schema),
        constraint_field="json_schema",
        stream_interval=message.stream_interval or None,
        priority=message.priority,
        tenant=tenant,
    )


def _check_counts(message: pb.GenerateRequest) -> None:
    """Holds a message to a JSON body's limits, before its lists are turned into Python's."""
    _check_count("prompts", len(message.prompts), MAX_CONTAINERS)
    _check_count("prompts", sum(len(each.token_ids) for each in message.prompts), MAX_VALUES)
    _check_count("logit_bias", len(message.logit_bias), MAX_KEYS)
    for field in ("token_ids", "stop", "stop_token_ids"):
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
    if message.tools:
        raise invalid("tools", "it needs messages")
    if isinstance(message, pb.GenerateRequest) and message.tool_choice:
        raise invalid("tool_choice", "it needs messages")
    if message.chat_template_kwargs:
        raise invalid("chat_template_kwargs", "it needs messages")


def _optional_object(text: str, field: str) -> Json | None:
    return load_object(text, field) if text else None


def _chat(message: PromptMessage) -> Chat:
    _check_count("messages", len(message.messages), MAX_CONTAINERS)
    num_calls = sum(len(each.tool_calls) for each in message.messages)
    _check_count("messages", len(message.messages) + num_calls, MAX_CONTAINERS)
    _check_count("tools", len(message.tools), MAX_CONTAINERS)
    tools = _tools(message)
    options = _optional_object(message.chat_template_kwargs, "chat_template_kwargs") or {}
    return Chat([_template_message(each) for each in message.messages], tools, options)


def _tools(message: PromptMessage) -> Tools:
    offered = []
    for tool in message.tools:
        parameters = _optional_object(tool.parameters, "tools")
        offered.append(Tool(tool.name, tool.description or None, parameters, tool.strict))
    if isinstance(message, pb.TokenizeRequest):
        return Tools(offered)
    choice = message.tool_choice or "auto"
    is_parallel = not message.single_tool_call
    if choice in TOOL_MODES:
        return Tools(offered, mode=choice, is_parallel=is_parallel)
    return Tools(offered, mode="required", named=choice, is_parallel=is_parallel)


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
