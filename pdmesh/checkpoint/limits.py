"""Reads a model's vocabulary size and context length from config.json, for any architecture."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt, ValidationError

from pdmesh.checkpoint.files import read_config
from pdmesh.errors import StartupError

CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "max_sequence_length",
    "seq_length",
    "max_target_positions",
)
"""Architectures have these names for their context length. The first that is present counts."""
UNSTATED_DEFAULTS = {"gemma3_text": {"vocab_size": 262_208, "max_position_embeddings": 131_072}}
"""The published checkpoints of these types leave the keys out of `text_config`."""


@dataclass(frozen=True)
class ModelLimits:
    vocab_size: int
    context_length: int | None
    """The most tokens that the model allows, or None if its config states no limit."""


class _Sizes(BaseModel):
    vocab_size: PositiveInt
    num_positions: PositiveInt | None = Field(None, validation_alias=AliasChoices(*CONTEXT_KEYS))


class _Yarn(BaseModel):
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None


def read_limits(
    folder: Path, model: str, overrides: Mapping[str, Any] | None = None
) -> ModelLimits:
    """`model` is the name that errors give the model."""
    config = read_config(folder, overrides)
    try:
        return limits_of(config)
    except ValueError as error:
        raise StartupError(f"can't serve model {model}: {error}") from None


def limits_of(config: Mapping[str, Any]) -> ModelLimits:
    """Raises a ValueError that names the key at fault."""
    try:
        text_config = _text_config(config)
        sizes = _Sizes.model_validate(text_config)
        if sizes.num_positions is None:
            return ModelLimits(sizes.vocab_size, None)
        context_length = _context_length(sizes.num_positions, _rope(text_config))
        return ModelLimits(sizes.vocab_size, context_length)
    except ValidationError as error:
        problem = error.errors()[0]
        found = "" if problem["type"] == "missing" else f" is {problem['input']!r}"
        raise ValueError(f"config.json {problem['loc'][0]}{found}: {problem['msg']}") from None


def _text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """A multimodal checkpoint keeps its language model's keys under `text_config`."""
    nested = config.get("text_config", {})
    if not isinstance(nested, dict):
        raise ValueError("text_config must be an object")
    nested = UNSTATED_DEFAULTS.get(str(nested.get("model_type")), {}) | nested
    return nested if "vocab_size" in nested else config


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """Where RoPE differs by layer type, that of the full-attention layers bounds the context."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if isinstance(rope, dict):
        rope = rope.get("full_attention", rope) or {}
    if not isinstance(rope, dict):
        raise ValueError("rope_scaling must be an object")
    return rope


def _context_length(num_positions: int, rope: dict[str, Any]) -> int:
    """Of the kinds of RoPE scaling, only YaRN reaches past the stated number of positions."""
    if (rope.get("rope_type") or rope.get("type")) != "yarn":
        return num_positions
    yarn = _Yarn.model_validate(rope)
    trained_positions = yarn.original_max_position_embeddings or num_positions
    return max(num_positions, int((yarn.factor or 1.0) * trained_positions))
