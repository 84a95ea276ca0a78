"""The content blocks that a request may have, and the roles that may have each."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from ..request import Json
from .schema import BodyPart, Items, quoted
from .signatures import thought_in

ERROR_PREFIX = "Error: "
"""Chat templates have no flag for a tool's failure, so the model reads of it in the result."""


class Block(BodyPart, extra="ignore"):
    """Clients send replies back with fields of their own, so unknown fields are ignored."""


def _one_of(**kinds: type[Block]) -> PlainValidator:
    """Validates a block as the model that its `type` names."""

    def validate(block: object) -> Block:
        kind = block.get("type") if isinstance(block, dict) else None
        if not isinstance(kind, str):
            raise ValueError("must be a block, which is an object with a type")
        if kind not in kinds:
            expected = ", ".join(kinds)
            raise ValueError(
                f"a block of type {quoted(kind)} is not supported here, only {expected}"
            )
        return kinds[kind].model_validate(block)

    return PlainValidator(validate)


def _as_blocks(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


TEXT_OR_BLOCKS = BeforeValidator(_as_blocks)


class Text(Block):
    text: str


Texts = Annotated[Items[Annotated[Text, _one_of(text=Text)]], TEXT_OR_BLOCKS]


class Thinking(Block):
    thinking: str = ""
    signature: str = ""

    @model_validator(mode="after")
    def _restore_omitted_thought(self) -> Self:
        self.thinking = self.thinking or thought_in(self.signature)
        return self


class RedactedThinking(Block):
    """Only Anthropic can decrypt it, so the model is not shown it."""


class ToolUse(Block):
    id: str
    name: str
    input: Json


class ToolReference(Block):
    """A client's own search has found this tool, which is offered from now on even if deferred."""

    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} is now available."


_RESULT_BLOCK = _one_of(text=Text, tool_reference=ToolReference)
ResultContent = Annotated[Items[Annotated[Text | ToolReference, _RESULT_BLOCK]], TEXT_OR_BLOCKS]


class ToolResult(Block):
    tool_use_id: str
    content: ResultContent = Field(default_factory=list)
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    @property
    def text(self) -> str:
        has_failed = self.is_error or self.status == "failed"
        return (ERROR_PREFIX if has_failed else "") + joined([each.text for each in self.content])


_USER_BLOCK = _one_of(text=Text, tool_result=ToolResult)
_ASSISTANT_BLOCK = _one_of(
    text=Text, tool_use=ToolUse, thinking=Thinking, redacted_thinking=RedactedThinking
)
UserContent = Annotated[Items[Annotated[Block, _USER_BLOCK]], TEXT_OR_BLOCKS]
AssistantContent = Annotated[Items[Annotated[Block, _ASSISTANT_BLOCK]], TEXT_OR_BLOCKS]


def joined(texts: list[str]) -> str:
    return "\n".join(filter(None, texts))
