"""Lists pdmesh's own model families, and reads a checkpoint's config into a ModelSpec."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from pdmesh.checkpoint.files import read_config
from pdmesh.checkpoint.tensors import tensor_sizes
from pdmesh.models import deepseek, granite, llama, mimo, mistral, qwen, qwen3_5
from pdmesh.models.refusal import TRY_TRANSFORMERS, TRY_VLLM, UnsupportedModelError, refusing
from pdmesh.models.spec import ModelSpec

FAMILIES: dict[str, Callable[[dict[str, Any]], ModelSpec]] = {
    "LlamaForCausalLM": llama.describe,
    "MistralForCausalLM": mistral.describe,
    "Qwen2ForCausalLM": qwen.describe_qwen2,
    "Qwen3ForCausalLM": qwen.describe_qwen3,
    "Qwen3MoeForCausalLM": qwen.describe_qwen3_moe,
    "Qwen3_5ForCausalLM": qwen3_5.describe,
    "Qwen3_5ForConditionalGeneration": qwen3_5.describe,
    "Qwen3_5MoeForCausalLM": qwen3_5.describe_moe,
    "Qwen3_5MoeForConditionalGeneration": qwen3_5.describe_moe,
    "MiMoV2FlashForCausalLM": mimo.describe,
    "MiMoV2ForCausalLM": mimo.describe,
    "GraniteMoeForCausalLM": granite.describe_moe,
    "DeepseekV3ForCausalLM": deepseek.describe,
}
# Each supported `quant_method`, with those of its formats that CheckpointTensors reads correctly.
QUANTISATIONS: dict[str, set[str | None]] = {
    "fp8": {None},
    "modelopt": {None, "FP8", "NVFP4", "MIXED_PRECISION"},
    "compressed-tensors": {"float-quantized", "nvfp4-pack-quantized"},
}


class Quantisation(BaseModel):
    """The `quantization_config` of config.json."""

    quant_method: str = "modelopt"
    quant_algo: str | None = None
    format: str | None = None
    transform_config: Annotated[dict[str, Any], Field(max_length=0)] | None = None
    """It must be empty, since pdmesh doesn't apply these rotations to activations."""
    store_dtype: Literal["fp8"] | None = None
    """Some checkpoints whose method is `fp8` say here that their experts are in MXFP4."""
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None


def _with_quantisation(spec: ModelSpec, config: dict[str, Any]) -> ModelSpec:
    stated = Quantisation.model_validate(config.get("quantization_config") or {})
    variant = stated.quant_algo or stated.format
    if variant not in QUANTISATIONS.get(stated.quant_method, ()):
        how = " ".join(filter(None, [stated.quant_method, variant]))
        raise ValueError(f"it is quantised by {how}, and pdmesh supports FP8 and NVFP4")
    return replace(spec, scale_block=stated.weight_block_size or spec.scale_block)


def _explain(error: ValueError) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    problem = error.errors()[0]
    key = ".".join(map(str, problem["loc"]))
    found = f" is {problem['input']!r}" if key and problem["type"] != "missing" else ""
    return f"config.json {key}{found}: {problem['msg']}"


def architecture_of(config: Mapping[str, Any]) -> str:
    return str((config.get("architectures") or ["not named"])[0])


def has_family(config: Mapping[str, Any]) -> bool:
    return architecture_of(config) in FAMILIES


def read_spec(folder: Path, model: str, overrides: Mapping[str, Any] | None = None) -> ModelSpec:
    config = read_config(folder, overrides)
    architecture = architecture_of(config)
    with refusing(model):
        if architecture not in FAMILIES:
            raise UnsupportedModelError(
                f"its architecture is {architecture}, and pdmesh's own families are "
                f"{', '.join(FAMILIES)}",
                TRY_TRANSFORMERS,
            )
        try:
            spec = FAMILIES[architecture](config)
        except ValueError as error:
            raise UnsupportedModelError(_explain(error), TRY_TRANSFORMERS) from None
        try:
            return _with_quantisation(spec, config)
        except ValueError as error:
            raise UnsupportedModelError(_explain(error), TRY_VLLM) from None


def with_stored_mtp_layers(spec: ModelSpec, folder: Path) -> ModelSpec:
    """Leaves out the MTP layers that the checkpoint lacks. transformers drops them as it saves."""
    if not spec.mtp_layers:
        return spec
    names = tensor_sizes(folder)
    stored = takewhile(lambda layer: f"{layer.projection}.weight" in names, spec.mtp_layers)
    return replace(spec, mtp_layers=tuple(stored))
