"""What a client asks for, whichever API it came by."""

import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pdmesh.errors import invalid
from pdmesh.sampling.params import SamplingParams
from pdmesh.v1.sampling_pb2 import FinishReason

from . import limits

Json = dict[str, Any]
TOOL_MODES = ("none", "auto", "required")
REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
NUM_SEEDS = 2**64


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Json | None = None
    is_strict: bool = False
    """Whether the tool's arguments must follow `parameters` even when the model chooses freely."""
    written_keys: Sequence[str] = field(default=(), compare=False)
    """The keys that the client gave the function, in its order, which a prompt keeps."""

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
    allowed: Collection[str] | None = None
    """The names of the only tools that may be called. The model is still shown all of them."""

    def __post_init__(self) -> None:
        names = [tool.name for tool in self.offered]
        if len(names) > limits.MAX_TOOLS or len(set(names)) < len(names):
            raise invalid("tools", f"at most {limits.MAX_TOOLS} are allowed, with different names")
        if self.mode not in TOOL_MODES:
            raise invalid("tool_choice", f"must be one of {', '.join(TOOL_MODES)}, or a function")
        if self.named and self.allowed is not None:
            raise invalid("tool_choice", "it can't name a tool and also list the allowed ones")
        if (self.is_forced and not self.callable) or not set(self.allowed or ()) <= set(names):
            raise invalid("tool_choice", "it asks for a tool that is not in tools")

    @property
    def callable(self) -> list[Tool]:
        if self.mode == "none":
            return []
        names = self.allowed if self.named is None else [self.named]
        return [tool for tool in self.offered if names is None or tool.name in names]

    @property
    def is_forced(self) -> bool:
        return self.mode == "required" or self.named is not None

    def is_enforced(self, tool: Tool) -> bool:
        """Whether a grammar holds the tool's arguments to its schema."""
        return tool.is_strict or self.is_forced


NO_TOOLS = Tools()


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Json]
    """These have the form that chat templates expect, which `template_message` gives."""
    tools: Tools = NO_TOOLS
    template_options: Mapping[str, object] = field(default_factory=dict)
    adds_generation_prompt: bool | None = None
    """By default the prompt ends by opening the assistant's turn, unless a message is continued."""
    continues_final_message: bool = False
    reasoning_effort: str | None = None
    """This is one of REASONING_EFFORTS. "none" asks the model not to think."""
    wants_thought_apart: bool = False
    """Whether the client's API always keeps reasoning apart from text, whatever the settings."""

    def __post_init__(self) -> None:
        if self.continues_final_message and self.adds_generation_prompt:
            raise invalid("continue_final_message", "it can't be used with add_generation_prompt")
        if self.reasoning_effort not in (None, *REASONING_EFFORTS):
            raise invalid("reasoning_effort", f"must be one of {', '.join(REASONING_EFFORTS)}")


Prompt = str | Sequence[int] | Chat


@dataclass(frozen=True)
class JsonSchema:
    schema: Json
    is_strict: bool = False
    """Whether a keyword that can't be enforced is an error. Otherwise it is passed over."""


@dataclass(frozen=True)
class Choices:
    texts: Sequence[str]


@dataclass(frozen=True)
class Regex:
    pattern: str


@dataclass(frozen=True)
class Grammar:
    source: str
    """It is in GBNF or in Lark's syntax, both of which vLLM takes."""


Constraint = JsonSchema | Choices | Regex | Grammar
"""What the text of an answer must follow."""
JSON_OBJECT = JsonSchema({"type": "object"})


def only_constraint(given: Sequence[tuple[str, Constraint]]) -> tuple[str, Constraint] | None:
    """Takes a request's constraints, each after the name of its field. It may have only one."""
    if len(given) > 1:
        (first, _), (second, _), *_ = given
        raise invalid(second, f"an answer can follow only one constraint, and {first} has another")
    return given[0] if given else None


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
    clamps_max_tokens: bool = False
    """Whether a `max_tokens` that the context has no room for is lowered, and not refused."""
    min_tokens: int = 0
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    includes_stop: bool = False
    """Whether the stop string or stop token stays in the text."""
    ignore_eos: bool = False
    skips_special_tokens: bool = True
    adds_special_tokens: bool | None = None
    """By default a text gets the tokenizer's own, such as BOS, and a chat has its template's."""
    cache_salt: str = ""
    echo: bool = False
    constraint: Constraint | None = None
    stream_interval: int | None = None
    wants_running_usage: bool = False
    priority: int = 0
    """It orders the requests of one tenant, lowest first."""
    tenant: str = ""
    """It stands for the client's API key, and is empty if the gateway has no keys."""
    # Errors name a field as the client's API does.
    prompt_field: str = "prompt"
    max_tokens_field: str = "max_tokens"
    constraint_field: str = "response_format"

    def __post_init__(self) -> None:
        if not 1 <= self.n <= limits.MAX_N:
            raise invalid("n", f"must be from 1 to {limits.MAX_N}")
        if self.num_choices > limits.MAX_CHOICES:
            raise invalid(self.prompt_field, f"prompts times n may be at most {limits.MAX_CHOICES}")
        fewest_tokens = 0 if self.echo else 1
        if self.max_tokens is not None and self.max_tokens < fewest_tokens:
            raise invalid(self.max_tokens_field, "must be at least 1, or with echo 0")
        if self.min_tokens < 0 or self.min_tokens > (self.max_tokens or self.min_tokens):
            raise invalid("min_tokens", f"must be from 0 to {self.max_tokens_field}")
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
