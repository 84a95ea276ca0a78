"""Finds a model's files in a folder or on the Hugging Face hub."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pdmesh.errors import StartupError

METADATA_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
SMALL_FILES = ["*.json", "*.py", "*.txt", "*.model", "*.tiktoken"]
WEIGHTS_INDEX = "model.safetensors.index.json"


def locate(model: str, *, weights: bool) -> Path:
    """Returns the model's folder. What is already on disk is used without asking the hub."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if model.startswith(("/", ".", "~")):
            raise StartupError(f"can't load model {model}: no such folder; check --model")
        folder = _from_hub(model, weights)
    if missing := _missing_files(folder, weights):
        raise StartupError(f"can't load model {model}: it has no {', '.join(missing)}")
    return folder


def fetch_small_files(model: str, folder: Path) -> None:
    """Adds to a hub model's folder what another engine may read too, such as the model's code.

    Without the hub it does nothing, and the engine names any file that it misses.
    """
    from huggingface_hub import snapshot_download

    if not Path(model).expanduser().is_dir():
        with contextlib.suppress(Exception):  # The hub's HTTP client has errors of its own.
            snapshot_download(model, revision=folder.name, allow_patterns=SMALL_FILES)


def read_json(path: Path) -> dict[str, Any]:
    """Returns the object in the file, or an empty one if there is no such file."""
    if not path.exists():
        return {}
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"can't read {path}: {error}") from None
    if not isinstance(value, dict):
        raise StartupError(f"can't read {path}: expected a JSON object")
    return value


def read_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Returns config.json with the overrides applied, also to any `text_config` within it."""
    config = read_json(folder / "config.json")
    overrides = dict(overrides or {})
    if overrides and isinstance(text := config.get("text_config"), dict):
        text_overrides = overrides.pop("text_config", None) or {}
        config["text_config"] = _overridden(text, overrides | text_overrides)
    return _overridden(config, overrides)


def _overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    changed = config | overrides
    scaling = overrides.get("rope_scaling")
    parameters = config.get("rope_parameters")
    if isinstance(scaling, dict) and isinstance(parameters, dict):
        # `rope_scaling` takes the place of `rope_parameters`, whose base frequency must survive.
        kept = {key: value for key, value in parameters.items() if key != "rope_type"}
        changed["rope_scaling"] = kept | scaling
    return changed


def weight_files(folder: Path) -> list[Path]:
    shards = read_json(folder / WEIGHTS_INDEX).get("weight_map", {})
    for name in shards.values():
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise StartupError(
                f"{folder / WEIGHTS_INDEX} names {name}, which is outside its folder"
            )
    names = sorted(set(shards.values())) or ["model.safetensors"]
    return [folder / name for name in names]


def _missing_files(folder: Path, weights: bool) -> list[str]:
    needed = [folder / "config.json", folder / "tokenizer.json"]
    if weights:
        needed += weight_files(folder)
    return [path.name for path in needed if not path.is_file()]


def _from_hub(model: str, weights: bool) -> Path:
    from huggingface_hub import errors, snapshot_download, try_to_load_from_cache

    try:
        # A download that was cut short may lack this file, and with it the chat template.
        config = try_to_load_from_cache(model, "tokenizer_config.json")
        if isinstance(config, str) and not _missing_files(Path(config).parent, weights):
            return Path(config).parent
        folder = Path(snapshot_download(model, allow_patterns=[*METADATA_FILES, WEIGHTS_INDEX]))
        if weights:
            # The index decides: shards can have any names, and other files may be copies of them.
            names = [str(path.relative_to(folder)) for path in weight_files(folder)]
            snapshot_download(model, revision=folder.name, allow_patterns=names)
        return folder
    except errors.GatedRepoError:
        reason = "it is gated; accept its terms on the hub and set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "it is no folder, and the hub has no such model"
    except Exception as error:  # noqa: BLE001 - the hub's HTTP client has errors of its own
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        reason = f"it is no folder, and the hub didn't supply it ({cause})"
    raise StartupError(f"can't load model {model}: {reason}; check --model")
