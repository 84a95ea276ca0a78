"""Lays one answer's outputs out as blocks, for the APIs whose replies are lists of them."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass

from pdmesh.v1.inference_pb2 import GenerateResponse


class BlockKind(enum.Enum):
    REASONING = enum.auto()
    TEXT = enum.auto()
    CALL = enum.auto()


@dataclass(frozen=True)
class BlockDelta:
    kind: BlockKind
    text: str
    """For a call, this is the next piece of its arguments, and may be empty."""
    opens_block: bool
    """Whether the block before this one, if there is any, has ended."""
    call_id: str = ""
    call_name: str = ""
    """Only the delta that opens a call has its id and name."""


class BlockSplitter:
    """The blocks are the same however many tokens each output has."""

    def __init__(self) -> None:
        self._kind: BlockKind | None = None

    def deltas(self, output: GenerateResponse) -> Iterator[BlockDelta]:
        yield from self._text(BlockKind.REASONING, output.reasoning)
        position = 0
        for call in output.tool_call_deltas:
            yield from self._text(BlockKind.TEXT, output.text[position : call.text_position])
            position = call.text_position
            self._kind = BlockKind.CALL
            yield BlockDelta(BlockKind.CALL, call.arguments, bool(call.name), call.id, call.name)
        yield from self._text(BlockKind.TEXT, output.text[position:])

    def _text(self, kind: BlockKind, text: str) -> Iterator[BlockDelta]:
        if text:
            opens_block = kind is not self._kind
            self._kind = kind
            yield BlockDelta(kind, text, opens_block)
