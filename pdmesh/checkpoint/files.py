"""Finds a model's files in a folder or on the Hugging Face hub."""

import contextlib
import json
import logging
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from pdmesh.errors import StartupError

log = logging.getLogger(__name__)

METADATA_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]
SMALL_FILES = ["*.json", "*.py", "*.txt", "*.model", "*.tiktoken"]
WEIGHTS_INDEX = "model.safetensors.index.json"
HUB_TIMEOUT_S = 5.0
"""A cache that can be served as it is waits this long for the hub to answer."""


def locate(model: str, *, weights: bool, revision: str | None = None) -> Path:
    """Returns the model's folder. What is already on disk is used without asking the hub.

    `revision` is a branch, tag or commit on the hub.
    """
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if model.startswith(("/", ".", "~")):
            raise StartupError(f"can't load model {model}: no such folder; check --model")
        folder = _from_hub(model, weights, revision)
    elif revision:
        raise StartupError(
            f"can't load model {model} at revision {revision}: it is a folder, and only a model "
            "on the hub has revisions; remove --model-revision"
        )
    if missing := _missing_files(folder, weights):
        raise StartupError(f"can't load model {model}: it has no {', '.join(missing)}")
    return folder


def config_at_hand(model: str, revision: str | None = None) -> Path | None:
    """Returns the folder that has the model's config.json, if there is one on this host."""
    from huggingface_hub import errors, try_to_load_from_cache

    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder if (folder / "config.json").is_file() else None
    try:
        config = try_to_load_from_cache(model, "config.json", revision=revision)
    except errors.HFValidationError:
        return None
    return Path(config).parent if isinstance(config, str) else None


def locate_copy(model: str, original: Path) -> Path:
    """Returns this node's copy of what another node located, even if its branch has moved since."""
    is_folder = Path(model).expanduser().is_dir()
    return locate(model, weights=True, revision=None if is_folder else original.name)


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


def _from_hub(model: str, weights: bool, revision: str | None) -> Path:
    from huggingface_hub import errors, try_to_load_from_cache

    flags = "--model and --model-revision" if revision else "--model"
    try:
        config = try_to_load_from_cache(model, "config.json", revision=revision)
        if isinstance(config, str) and not _missing_files(Path(config).parent, weights):
            _complete_cache(model, Path(config).parent)
            return Path(config).parent
        return _download(model, weights, revision)
    except errors.GatedRepoError:
        reason = "it is gated; accept its terms on the hub and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        reason = "the hub has no such branch, tag or commit of it"
        flags = "--model-revision"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "it is no folder, and the hub has no such model"
    except Exception as error:  # noqa: BLE001 - the hub's HTTP client has errors of its own
        reason = f"it is no folder, and the hub didn't supply it ({_cause(error)})"
    wanted = f"{model} at revision {revision}" if revision else model
    raise StartupError(f"can't load model {wanted}: {reason}; check {flags}")


def _cause(error: Exception) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0]


def _download(model: str, weights: bool, revision: str | None) -> Path:
    """Returns the snapshot's folder, whose name is its commit."""
    from huggingface_hub import snapshot_download

    patterns = [*METADATA_FILES, WEIGHTS_INDEX]
    folder = Path(snapshot_download(model, revision=revision, allow_patterns=patterns))
    if weights:
        # The index decides: shards can have any names, and other files may be copies of them.
        names = [str(path.relative_to(folder)) for path in weight_files(folder)]
        snapshot_download(model, revision=folder.name, allow_patterns=names)
    return folder


def _complete_cache(model: str, folder: Path) -> None:
    """Fetches the metadata that another program, or a download that was cut short, left out."""
    from huggingface_hub import HfApi

    if uncached := _uncached_metadata(model, folder):
        try:
            # A download has no timeout, and would wait for ever on a network that drops packets.
            HfApi().model_info(model, revision=folder.name, timeout=HUB_TIMEOUT_S)
            _download(model, weights=False, revision=folder.name)
        except Exception as error:  # noqa: BLE001 - the hub's HTTP client has errors of its own
            message = "%s is used without %s: the cache has none, and the hub didn't answer (%s)"
            log.warning(message, model, " or ".join(uncached), _cause(error))


def _uncached_metadata(model: str, folder: Path) -> list[str]:
    """Returns the files that the cache lacks, and that the hub has or may have."""
    import huggingface_hub as hub

    try:
        listed = [file.path for file in hub.get_cached_repo_tree(model, revision=folder.name)]
    except Exception:  # noqa: BLE001 - older libraries keep no lists of files, and lack this call
        # For a file that the hub is known to lack, the library returns a marker instead of None.
        usual = _usual_metadata(folder)
        cached = {
            name: hub.try_to_load_from_cache(model, name, revision=folder.name) for name in usual
        }
        return [name for name in usual if cached[name] is None]
    wanted = [name for name in listed if any(fnmatch(name, each) for each in METADATA_FILES)]
    return [name for name in wanted if not (folder / name).is_file()]


def _usual_metadata(folder: Path) -> list[str]:
    names = ["tokenizer_config.json", "generation_config.json"]
    has_template = "chat_template" in read_json(folder / "tokenizer_config.json")
    if not (has_template or (folder / "chat_template.json").is_file()):
        names.append("chat_template.jinja")
    return names
