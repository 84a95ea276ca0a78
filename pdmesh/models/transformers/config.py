"""Turns config.json into transformers' own classes, and refuses what it shows to be unsupported."""

import copy
import json
from collections.abc import Mapping
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from pdmesh.checkpoint.limits import limits_of
from pdmesh.models.families import architecture_of
from pdmesh.models.refusal import TRY_VLLM, UnsupportedModelError, failing_as

ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention"}
UNSUPPORTED_KEYS = {
    "index_topk": "its attention is sparse, over the keys that an indexer chooses",
    "attn_temperature_tuning": "it scales attention by a token's place in the batch",
    "is_encoder_decoder": "it needs an encoder",
}
"""With any of these set, a short prompt may give the right answer and a long one a wrong one."""
FIXED_ROPE_TYPES = {"default", "linear", "llama3", "yarn", "proportional"}
DEQUANTISED_METHODS = ("fp8", "mxfp4")
IGNORED_KEYS = {"auto_map", "transformers_weights", "fusion_config"}
"""With these transformers would run the checkpoint's code, read other files or change layers."""


class Architecture(NamedTuple):
    model_class: type[PreTrainedModel]
    config: PreTrainedConfig
    """It asks for transformers' plain attention and experts, whatever config.json says."""


def read_architecture(keys: Mapping[str, Any]) -> Architecture:
    """Only classes that are part of transformers are ever used."""
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    name = architecture_of(keys)
    model_type = str(keys.get("model_type"))
    with failing_as(f"transformers can't import {name}"):
        model_class = getattr(transformers, name, None) or _adopted_class(model_type, name)
    is_known = isinstance(model_class, type) and issubclass(model_class, PreTrainedModel)
    if not (model_class and is_known and model_type in transformers.CONFIG_MAPPING):
        reason = (
            f"its architecture is {name}, of type {model_type}, which neither pdmesh nor "
            f"transformers {transformers.__version__} has"
        )
        if "auto_map" in keys:
            reason += ", and pdmesh never runs a checkpoint's code"
        raise UnsupportedModelError(reason, TRY_VLLM)
    if not model_class.can_generate():
        raise UnsupportedModelError(f"its architecture is {name}, which doesn't generate text")
    kept = {key: copy.deepcopy(value) for key, value in keys.items() if key not in IGNORED_KEYS}
    _dequantise(kept)
    with failing_as("transformers refuses its config.json"), NamedTemporaryFile("w") as file:
        # Only from a file does transformers read its own spelling of infinity.
        json.dump(kept, file)
        file.flush()
        config = transformers.CONFIG_MAPPING[model_type].from_json_file(file.name)
    config._attn_implementation = "eager"
    config._experts_implementation = "eager"
    return Architecture(model_class, config)


def _adopted_class(model_type: str, name: str) -> Any:
    """transformers runs some types that came with their own code, on another type's class."""
    class_name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    if not (class_name and name.endswith("ForCausalLM")):
        return None
    model_class = getattr(transformers, class_name)
    return None if model_class.config_class.model_type.startswith(model_type) else model_class


def _dequantise(keys: dict[str, Any]) -> None:
    """transformers' quantised layers fetch their kernels from the hub, so none is ever built."""
    if not (stated := keys.get("quantization_config")):
        return
    method = stated.get("quant_method") if isinstance(stated, dict) else stated
    if method not in DEQUANTISED_METHODS or not isinstance(stated, dict):
        raise UnsupportedModelError(
            f"it is quantised by {method}, and the transformers back end reads only "
            f"{' and '.join(DEQUANTISED_METHODS)}",
            TRY_VLLM,
        )
    stated["dequantize"] = True


def check_layers(architecture: Architecture) -> None:
    """Refuses a model that looks at earlier tokens in any way but full or window attention."""
    config = architecture.config.get_text_config(decoder=True)
    if others := set(getattr(config, "layer_types", None) or []) - ATTENTION_LAYER_TYPES:
        raise UnsupportedModelError(
            f"it has {' and '.join(sorted(others))} layers, and the transformers back end has only "
            "full and sliding-window attention"
        )
    for key, reason in UNSUPPORTED_KEYS.items():
        if getattr(config, key, None) or getattr(architecture.config, key, None):
            raise UnsupportedModelError(f"{reason} ({key})")


def choose_context_length(config: PreTrainedConfig, requested: int | None) -> int | None:
    """Returns the longest context in which a token's result doesn't depend on its batch.

    `requested` is the `context_length` setting. The result is None if nothing gives a limit.
    """
    text_config = config.get_text_config(decoder=True)
    with failing_as("its context length can't be read"):
        limit = limits_of(text_config.to_dict()).context_length or requested
    for rope in _ropes(text_config):
        rope_type = rope.get("rope_type", "default")
        # Dynamic scaling begins past max_position_embeddings, which no request may reach.
        if rope_type in FIXED_ROPE_TYPES or rope_type == "dynamic":
            continue
        if rope_type != "longrope":
            raise UnsupportedModelError(f"pdmesh doesn't know its RoPE type, {rope_type}", TRY_VLLM)
        fixed_up_to = int(rope["original_max_position_embeddings"])
        if (requested or limit or 0) > fixed_up_to:
            raise UnsupportedModelError(
                f"its RoPE is longrope, whose frequencies change with the longest sequence in a "
                f"batch once that passes {fixed_up_to} tokens",
                f"set --context-length to at most {fixed_up_to}",
                TRY_VLLM,
            )
        limit = min(limit or fixed_up_to, fixed_up_to)
    return limit


def _ropes(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """RoPE's parameters are either the same for all layers, or given for each layer type."""
    stated = getattr(config, "rope_parameters", None) or {}
    return [each for each in stated.values() if isinstance(each, dict)] or [stated]
