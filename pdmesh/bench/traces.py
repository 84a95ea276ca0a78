"""Reads the public traces' formats, and fits their rows into a context."""

import heapq
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import BaseModel, BeforeValidator, Field
from pydantic_core import from_json

from pdmesh.bench.cells import decimal_number, epoch_seconds, whole_number
from pdmesh.bench.rows import read_rows
from pdmesh.client.gateway import Json
from pdmesh.config.values import Whole
from pdmesh.errors import StartupError
from pdmesh.recipes.sections import LongRows

BLOCK_TOKENS = 512


@dataclass(frozen=True, slots=True)
class PlannedRequest:
    due_s: float | None
    """The time since the point began. With None, it is sent as soon as the concurrency allows."""
    input_len: int
    output_len: int
    blocks: Sequence[int] = ()
    """Prompts with the same blocks start with the same tokens."""
    block_tokens: float = BLOCK_TOKENS
    """In a scaled trace this is no whole number, and each block's end is rounded."""

    @property
    def num_tokens(self) -> int:
        return self.input_len + self.output_len


def _as_ids(value: object) -> object:
    """A table's cell holds the list as JSON text."""
    return from_json(value.strip() or "[]") if isinstance(value, str) else value or []


Elapsed = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(decimal_number)]
Length = Annotated[Whole, BeforeValidator(whole_number)]
BlockIds = Annotated[list[int], BeforeValidator(_as_ids)]


class TraceRow(BaseModel):
    format: ClassVar[str]
    ticks_per_s: ClassVar[int] = 1
    block_tokens: ClassVar[int] = BLOCK_TOKENS

    timestamp: Elapsed
    input_length: Length
    output_length: Length
    hash_ids: BlockIds = Field(default_factory=list)


class MooncakeRow(TraceRow):
    format = "Mooncake"
    ticks_per_s = 1000


class BailianRow(TraceRow):
    """Only `parent_chat_id` tells it from Mooncake's row, whose units differ."""

    format = "Qwen-Bailian"
    block_tokens = 16

    parent_chat_id: object


class AzureRow(TraceRow):
    format = "Azure"

    timestamp: Annotated[float, BeforeValidator(epoch_seconds)] = Field(alias="TIMESTAMP")
    input_length: Length = Field(alias="ContextTokens")
    output_length: Length = Field(alias="GeneratedTokens")


class BurstGptRow(TraceRow):
    format = "BurstGPT"

    timestamp: Elapsed = Field(alias="Timestamp")
    input_length: Length = Field(alias="Request tokens")
    output_length: Length = Field(alias="Response tokens")


FORMATS = (BailianRow, MooncakeRow, AzureRow, BurstGptRow)


@dataclass(frozen=True)
class Replay:
    requests: list[PlannedRequest]
    summary: Json
    """What became of the trace's rows, in the form that result.json has."""


class Trace:
    def __init__(self, path: Path, max_rows: int | None) -> None:
        """Checks every row, but holds only the `max_rows` earliest in memory."""
        self._path = path
        self._num_empty = 0
        rows = self._rows_with_tokens()
        by_time = attrgetter("timestamp")
        kept = heapq.nsmallest(max_rows, rows, by_time) if max_rows else sorted(rows, key=by_time)
        if not kept:
            raise StartupError(f"no row of {path} has both a prompt and an answer")
        self._format = kept[0].format
        self._requests = [_planned(row, kept[0].timestamp) for row in kept]

    def _rows_with_tokens(self) -> Iterator[TraceRow]:
        """BurstGPT records a failed request with no tokens, and no server can be asked for that."""
        for row in read_rows(self._path, *FORMATS):
            if row.input_length and row.output_length:
                yield row
            else:
                self._num_empty += 1

    def fit(self, context_length: int | None, long_rows: LongRows) -> Replay:
        """Without a context length, every row is taken to fit."""
        requests = self._requests
        longest = max(request.num_tokens for request in requests)
        limit = context_length or longest
        num_long = sum(request.num_tokens > limit for request in requests)
        scale = 1.0
        if num_long and long_rows == "error":
            raise StartupError(
                f"{num_long} of {len(requests)} rows of {self._path} exceed the context of {limit} "
                f"tokens, and the longest has {longest}; set --long-rows, or a recipe's "
                "benchmark.long_rows, to scale, clip or skip"
            )
        if long_rows == "skip":
            requests = [request for request in requests if request.num_tokens <= limit]
        elif long_rows == "clip":
            requests = [_clipped(request, limit) for request in requests]
        elif num_long:
            scale = limit / longest
            requests = [_clipped(_scaled(request, scale), limit) for request in requests]
        if not requests:
            raise StartupError(
                f"all {num_long} rows of {self._path} exceed the context of {limit} tokens, so "
                "skipping leaves none; scale or clip them"
            )
        summary = {
            "format": self._format,
            "rows": len(self._requests),
            "span_s": self._requests[-1].due_s,
            "empty_rows": self._num_empty,
            "context_length": context_length,
            "long_rows": num_long,
            "scale": scale,
            "mean_input_len": statistics.fmean(request.input_len for request in requests),
            "mean_output_len": statistics.fmean(request.output_len for request in requests),
        }
        return Replay(requests, summary)


def _planned(row: TraceRow, first_timestamp: float) -> PlannedRequest:
    due_s = (row.timestamp - first_timestamp) / row.ticks_per_s
    lengths = (row.input_length, row.output_length)
    return PlannedRequest(due_s, *lengths, row.hash_ids, row.block_tokens)


def _scaled(request: PlannedRequest, scale: float) -> PlannedRequest:
    """The blocks shrink too, so prompts share the same fraction of their tokens as before."""
    return replace(
        request,
        input_len=max(1, round(request.input_len * scale)),
        output_len=max(1, round(request.output_len * scale)),
        block_tokens=request.block_tokens * scale,
    )


def _clipped(request: PlannedRequest, limit: int) -> PlannedRequest:
    """The prompt loses its end, down to half of the context. The answer loses the rest."""
    input_len = min(request.input_len, max(limit - request.output_len, limit // 2))
    output_len = min(request.output_len, limit - input_len)
    return replace(request, input_len=input_len, output_len=output_len)
