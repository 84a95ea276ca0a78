"""Reads Messages API bodies. What would change the answer and isn't supported is refused."""

import uuid
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator

from pdmesh.errors import invalid

from ..http.bodies import validate
from ..limits import Data, load_object
from ..request import Chat, Json, JsonSchema, Request
from ..sampling_defaults import SamplingDefaults
from .content import Texts
from .messages import EffortConfig, Message, for_template, latest_effort, referenced_tools
from .schema import BodyPart, Items
from .tools import ToolChoice, ToolSpec

NO_EFFECT_ON_THE_ANSWER = {
    "anthropic_beta",
    "anthropic_version",
    "billing_policy",
    "cache_control",
    "diagnostics",
    "fallback_credit_token",
    "fallbacks",
    "inference_geo",
    "metadata",
    "server_timeout_minutes",
    "service_tier",
    "speed",
}
# These parameters are unsupported. Each is accepted at the one value at which it does nothing.
NEUTRAL_VALUES: dict[str, object] = {"mcp_servers": [], "resumption": {"type": "disabled"}}
KEEPS_ALL_THOUGHTS = [
    {"type": "clear_thinking_20251015", "keep": keep} for keep in ("all", {"type": "all"})
]
EFFORT_BELOW_BUDGET = {4096: "low", 16384: "medium"}
DEFAULT_EFFORT = "high"


class ThinkingConfig(BodyPart):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"
    block_binding: Any = None
    """It says what to do with a thinking block that fails a check, and no block is checked."""

    @property
    def effort(self) -> str:
        """Nothing can end a thought at a count of tokens, so a budget only chooses an effort."""
        for bound, effort in EFFORT_BELOW_BUDGET.items():
            if self.budget_tokens is not None and self.budget_tokens < bound:
                return effort
        return DEFAULT_EFFORT


class JsonFormat(BodyPart):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(EffortConfig):
    format: JsonFormat | None = None


class ContextManagement(BodyPart):
    edits: Items[Json] = Field(default_factory=list)

    @field_validator("edits")
    @classmethod
    def _refuse_edits(cls, edits: list[Json]) -> list[Json]:
        if not all(edit in KEEPS_ALL_THOUGHTS for edit in edits):
            raise ValueError("the only edit supported is clear_thinking_20251015 that keeps all")
        return edits


class MessagesBody(BodyPart):
    """Both routes take this body, so a client can count the tokens of just what it will send."""

    model: str | None = None
    messages: Annotated[Items[Message], Field(min_length=1)]
    system: Texts = Field(default_factory=list)
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    stream: bool = False
    stop_sequences: Items[str] = Field(default_factory=list)
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**32)] | None = None
    tools: Items[ToolSpec] = Field(default_factory=list)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: JsonFormat | None = None
    context_management: ContextManagement | None = None
    cache_salt: str = ""
    chat_template_kwargs: Json = Field(default_factory=dict)

    @classmethod
    def parse(cls, data: Data) -> Self:
        body = {
            name: value
            for name, value in load_object(data).items()
            if name not in NO_EFFECT_ON_THE_ANSWER and value != NEUTRAL_VALUES.get(name)
        }
        if "thread" in body:
            raise invalid(
                "thread", "nothing is stored here; send the whole conversation without it"
            )
        return validate(cls, body)

    def to_chat(self) -> Chat:
        """A final message of the assistant's is a prefill, which the answer continues."""
        messages = for_template(self.system, self.messages)
        if messages[-1:] == [{"role": "assistant", "content": ""}]:
            messages.pop()
        if not messages:
            raise invalid("messages", "they have no content")
        if "tool_calls" in messages[-1]:
            raise invalid("messages", "a tool_use must be followed by a user's tool_result")
        return Chat(
            messages,
            self.tool_choice.among(self.tools, referenced_tools(self.messages)),
            self.chat_template_kwargs,
            continues_final_message=messages[-1]["role"] == "assistant",
            reasoning_effort=self._reasoning_effort(),
            wants_thought_apart=True,
        )

    def to_request(self, defaults: SamplingDefaults) -> Request:
        chat = self.to_chat()
        if self.output_format and self.output_config.format:
            raise invalid("output_format", "it is the older name of output_config.format; send one")
        json_format = self.output_format or self.output_config.format
        format_field = "output_format" if self.output_format else "output_config.format"
        if json_format and chat.continues_final_message:
            raise invalid(format_field, "it can't be used when the last message is the assistant's")
        return Request(
            id=f"msg_{uuid.uuid4().hex}",
            model=self.model,
            prompts=[chat],
            sampling=defaults.complete(
                temperature=self.temperature, top_p=self.top_p, top_k=self.top_k
            ),
            # A worker samples one token even when the client wants only its prompt cached.
            max_tokens=1 if self.max_tokens == 0 else self.max_tokens,
            # Anthropic requires `max_tokens`, so clients send a large one whatever the context is.
            clamps_max_tokens=True,
            stop=list(filter(None, self.stop_sequences)),
            cache_salt=self.cache_salt,
            constraint=JsonSchema(json_format.schema_, is_strict=True) if json_format else None,
            wants_running_usage=self.stream,  # A stream's first event has the input tokens.
            prompt_field="messages",
            constraint_field=format_field,
        )

    def _reasoning_effort(self) -> str | None:
        thinking = self.thinking
        if thinking and thinking.type == "disabled":
            return "none"
        named = latest_effort(self.messages) or self.output_config.effort
        return named or (thinking.effort if thinking else None)
