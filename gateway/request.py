"""What a client asks for, whichever API it came by."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pdmesh.errors import invalid
from pdmesh.sampling.params import SamplingParams
from pdmesh.v1.sampling_pb2 import FinishReason

from . import limits

Json = dict[str, Any]
TOOL_MODES = ("none", "auto", "required")
ROLES = ("system", "developer", "user", "assistant", "tool")
NUM_SEEDS = 2**64


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Json | None = None
    is_strict: bool = False
    """Whether the tool's arguments must follow `parameters` even when the model chooses freely."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_.-]{1,128}", self.name):
            raise invalid("tools", "a name must have 1 to 128 letters, digits, dots, _ or -")


@dataclass(frozen=True)
class Tools:
    """The tools that a chat offers, and how the model may choose among them."""

    offered: Sequence[Tool] = ()
    mode: str = "auto"
    named: str | None = None
    """The name of the tool that must be called, if the client chose one."""
    is_parallel: bool = True

    def __post_init__(self) -> None:
        names = [tool.name for tool in self.offered]
        if len(names) > limits.MAX_TOOLS or len(set(names)) < len(names):
            raise invalid("tools", f"at most {limits.MAX_TOOLS} are allowed, with different names")
        if self.mode not in TOOL_MODES:
            raise invalid("tool_choice", f"must be one of {', '.join(TOOL_MODES)}, or a function")
        if self.is_forced and not self.callable:
            raise invalid("tool_choice", "it asks for a tool that is not in tools")

    @property
    def callable(self) -> list[Tool]:
        if self.mode == "none":
            return []
        return [tool for tool in self.offered if self.named in (None, tool.name)]

    @property
    def is_forced(self) -> bool:
        return self.mode == "required" or self.named is not None


NO_TOOLS = Tools()


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Json]
    """These have the form that chat templates expect, which `template_message` gives."""
    tools: Tools = NO_TOOLS
    template_options: Mapping[str, object] = field(default_factory=dict)


Prompt = str | Sequence[int] | Chat


@dataclass(frozen=True)
class Request:
    id: str
    model: str | None
    prompts: Sequence[Prompt]
    sampling: SamplingParams
    has_own_seed: bool = False
    """Whether the client chose `sampling.seed`. Otherwise the gateway drew it."""
    n: int = 1
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    cache_salt: str = ""
    echo: bool = False
    json_schema: Json | None = None
    stream_interval: int | None = None
    wants_running_usage: bool = False
    priority: int = 0
    """It orders the requests of one tenant, lowest first."""
    tenant: str = ""
    """It stands for the client's API key, and is empty if the gateway has no keys."""
    # Errors name a field as the client's API does.
    prompt_field: str = "prompt"
    max_tokens_field: str = "max_tokens"
    schema_field: str = "response_format"

    def __post_init__(self) -> None:
        if not 1 <= self.n <= limits.MAX_N:
            raise invalid("n", f"must be from 1 to {limits.MAX_N}")
        if self.num_choices > limits.MAX_CHOICES:
            raise invalid(self.prompt_field, f"prompts times n may be at most {limits.MAX_CHOICES}")
        fewest_tokens = 0 if self.echo else 1
        if self.max_tokens is not None and self.max_tokens < fewest_tokens:
            raise invalid(self.max_tokens_field, "must be at least 1, or with echo 0")
        if self.stream_interval is not None and self.stream_interval < 1:
            raise invalid("stream_interval", "must be at least 1")
        if len(self.stop) > limits.MAX_STOP_STRINGS:
            raise invalid("stop", f"at most {limits.MAX_STOP_STRINGS} strings are allowed")
        if not all(0 < len(stop) <= limits.MAX_STOP_CHARACTERS for stop in self.stop):
            reason = f"each string must have 1 to {limits.MAX_STOP_CHARACTERS} characters"
            raise invalid("stop", reason)
        if len(self.stop_token_ids) > limits.MAX_STOP_TOKENS:
            raise invalid("stop_token_ids", f"at most {limits.MAX_STOP_TOKENS} are allowed")
        if len(self.cache_salt) > limits.MAX_SALT_CHARACTERS:
            raise invalid("cache_salt", f"may have at most {limits.MAX_SALT_CHARACTERS} characters")
        if not -limits.PRIORITY_BOUND <= self.priority < limits.PRIORITY_BOUND:
            raise invalid("priority", "must fit in a signed 64-bit integer")

    @property
    def num_choices(self) -> int:
        return len(self.prompts) * self.n

    @property
    def logprobs_per_token(self) -> int:
        logprobs = self.sampling.logprobs
        return 0 if logprobs is None else 1 + logprobs

    @property
    def chat(self) -> Chat | None:
        first = self.prompts[0]
        return first if isinstance(first, Chat) else None

    @property
    def tools(self) -> Tools:
        return self.chat.tools if self.chat else NO_TOOLS


def reason_name(reason: FinishReason.ValueType) -> str:
    return FinishReason.Name(reason).removeprefix("FINISH_REASON_").lower()


def seed_or_random(seed: int | None) -> int:
    return secrets.randbelow(NUM_SEEDS) if seed is None else seed % NUM_SEEDS


def template_message(role: str, content: str | None, **extras: object) -> Json:
    """Builds a message for a chat template. Extras that are empty are left out."""
    if role not in ROLES:
        raise invalid("messages", "a role must be system, developer, user, assistant or tool")
    if content is None and role != "assistant":
        raise invalid("messages", f"a {role} message needs content")
    message = {"role": "system" if role == "developer" else role, "content": content or ""}
    return message | {name: value for name, value in extras.items() if value}


def template_call(call_id: str, name: str, arguments: str) -> Json:
    """Templates take the arguments as an object, and the APIs carry them as text."""
    function = {"name": name, "arguments": limits.load_object(arguments or "{}", "messages")}
    return {"id": call_id, "type": "function", "function": function}
