"""The supported architectures."""

from collections.abc import Callable
from pathlib import Path

from pydantic import ValidationError

from pdmesh.checkpoint.files import locate, read_json
from pdmesh.errors import StartupError
from pdmesh.models import llama, mistral, qwen
from pdmesh.models.spec import DecoderConfig, DecoderSpec

FAMILIES: dict[str, Callable[[DecoderConfig], DecoderSpec]] = {
    "LlamaForCausalLM": llama.describe,
    "MistralForCausalLM": mistral.describe,
    "Qwen2ForCausalLM": qwen.describe_qwen2,
    "Qwen3ForCausalLM": qwen.describe_qwen3,
}


def read_spec(folder: Path, model: str) -> DecoderSpec:
    config = read_json(folder / "config.json")
    architecture = str((config.get("architectures") or ["not named"])[0])
    try:
        if architecture not in FAMILIES:
            raise ValueError(
                f"its architecture is {architecture}, and pdmesh supports {', '.join(FAMILIES)}"
            )
        if config.get("quantization_config"):
            raise ValueError("it is quantised, and pdmesh needs float32, bfloat16 or float16")
        return FAMILIES[architecture](DecoderConfig.model_validate(config))
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        found = f" is {problem['input']!r}" if key and problem["type"] != "missing" else ""
        reason = f"config.json {key}{found}: {problem['msg']}"
    except ValueError as error:
        reason = str(error)
    raise StartupError(f"can't serve model {model}: {reason}")


def fetch(model: str) -> tuple[Path, DecoderSpec]:
    """The model's folder and spec. An unsupported model is refused before its weights download."""
    spec = read_spec(locate(model, weights=False), model)
    return locate(model, weights=True), spec
