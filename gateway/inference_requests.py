"""Reads the Inference service's messages."""

import uuid

from pdmesh.engine.sampling import Sampling
from pdmesh.errors import invalid
from pdmesh.v1 import inference_pb2 as pb

from .limits import MAX_CONTAINERS, load_object
from .request import (
    TOOL_MODES,
    Chat,
    Json,
    Prompt,
    Request,
    Tool,
    Tools,
    seed_or_random,
    template_call,
    template_message,
)

CHAT_ONLY = ("tools", "tool_choice", "chat_template_kwargs")


def read_request(message: pb.GenerateRequest) -> Request:
    prompts, field = read_prompts(message)
    if message.echo and field == "messages":
        raise invalid("echo", "it can't be used with messages")
    return Request(
        id=f"gen-{uuid.uuid4().hex}",
        model=message.model,
        prompts=prompts,
        prompt_field=field,
        sampling=Sampling(
            temperature=message.temperature if message.HasField("temperature") else 1.0,
            top_k=message.top_k,
            top_p=message.top_p if message.HasField("top_p") else 1.0,
            seed=seed_or_random(message.seed if message.HasField("seed") else None),
            logprobs=message.logprobs if message.HasField("logprobs") else None,
            min_p=message.min_p,
            presence_penalty=message.presence_penalty,
            frequency_penalty=message.frequency_penalty,
            repetition_penalty=message.repetition_penalty or 1.0,
            logit_bias=dict(message.logit_bias),
        ),
        n=message.n or 1,
        max_tokens=message.max_tokens if message.HasField("max_tokens") else None,
        stop=list(message.stop),
        stop_token_ids=list(message.stop_token_ids),
        ignore_eos=message.ignore_eos,
        cache_salt=message.cache_salt,
        echo=message.echo,
        json_schema=_object(message.json_schema, "json_schema"),
        schema_field="json_schema",
        stream_interval=message.stream_interval or None,
    )


def read_prompts(message: pb.GenerateRequest | pb.TokenizeRequest) -> tuple[list[Prompt], str]:
    """With the field that they came in."""
    kinds = [k for k in ("prompt", "token_ids", "messages", "prompts") if hasattr(message, k)]
    given = [kind for kind in kinds if getattr(message, kind)]
    if len(given) != 1:
        raise invalid("prompt", f"set exactly one of {', '.join(kinds)}")
    if message.messages:
        return [_chat(message)], "messages"
    if stray := [name for name in CHAT_ONLY if getattr(message, name, None)]:
        raise invalid(stray[0], "it needs messages")
    if isinstance(message, pb.TokenizeRequest) or message.prompt:
        return [message.prompt], "prompt"
    if any(each.text and each.token_ids for each in message.prompts):
        raise invalid("prompts", "each has either text or token_ids")
    prompts: list[Prompt] = [each.text or list(each.token_ids) for each in message.prompts]
    return prompts or [list(message.token_ids)], given[0]


def _object(text: str, field: str) -> Json | None:
    return load_object(text, field) if text else None


def _chat(message: pb.GenerateRequest | pb.TokenizeRequest) -> Chat:
    if len(message.messages) > MAX_CONTAINERS:
        raise invalid("messages", f"at most {MAX_CONTAINERS} are allowed")
    offered = [
        Tool(tool.name, tool.description or None, _object(tool.parameters, "tools"), tool.strict)
        for tool in message.tools
    ]
    tools = Tools(offered)
    if isinstance(message, pb.GenerateRequest):
        choice = message.tool_choice or "auto"
        mode, named = (choice, None) if choice in TOOL_MODES else ("required", choice)
        tools = Tools(offered, mode, named, not message.single_tool_call)
    options = _object(message.chat_template_kwargs, "chat_template_kwargs") or {}
    return Chat(list(map(_turn, message.messages)), tools, options)


def _turn(turn: pb.ChatMessage) -> Json:
    return template_message(
        turn.role,
        turn.content,
        name=turn.name,
        reasoning_content=turn.reasoning,
        tool_calls=[template_call(c.id, c.name, c.arguments) for c in turn.tool_calls],
        tool_call_id=turn.tool_call_id,
    )
