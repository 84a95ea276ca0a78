"""Reads what a checkpoint says about its special tokens, for the gateway and the workers alike."""

from pathlib import Path
from typing import Any

from pdmesh.checkpoint.files import read_json


def tokenizer_config(folder: Path) -> dict[str, Any]:
    special = read_json(folder / "special_tokens_map.json")
    return special | read_json(folder / "tokenizer_config.json")


def special_tokens(folder: Path) -> dict[str, str]:
    """Returns each special token's text, by its name in a chat template, such as `eos_token`."""
    config = tokenizer_config(folder)
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        config = extra | config
    return {
        name: value["content"] if isinstance(value, dict) else value
        for name, value in config.items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }


def adds_bos(folder: Path) -> bool | None:
    """Returns `add_bos_token`, or None if the checkpoint leaves the matter to tokenizer.json."""
    value = tokenizer_config(folder).get("add_bos_token")
    return value if isinstance(value, bool) else None


def eos_ids(folder: Path, tokenizer: Any) -> set[int]:
    """Returns every token that any of the checkpoint's files calls an end of sequence."""
    ids = [tokenizer.token_to_id(special_tokens(folder).get("eos_token", ""))]
    for name in ("config.json", "generation_config.json"):
        keys = read_json(folder / name)
        for value in (keys.get("eos_token_id"), keys.get("text_config", {}).get("eos_token_id")):
            ids += value if isinstance(value, list) else [value]
    return {id_ for id_ in ids if isinstance(id_, int) and id_ >= 0}
