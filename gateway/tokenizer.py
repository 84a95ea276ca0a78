"""The model's tokenizer and chat template, without transformers, which would load torch."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pdmesh.checkpoint.files import read_json
from pdmesh.checkpoint.fingerprint import tokenizer_digest
from pdmesh.errors import StartupError, invalid

# Byte-level vocabularies spell a byte as itself if it is printable, else as U+0100 and up.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(256 + i): b for i, b in enumerate(_UNPRINTABLE)}


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # The cores are the workers'.
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # noqa: BLE001 - the library raises bare Exception
            raise StartupError(f"can't read {folder / 'tokenizer.json'}: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.digest = tokenizer_digest(folder)
        self._added = self._tokenizer.get_added_tokens_decoder()
        self.longest_token = max(map(len, self._tokenizer.get_vocab()))
        """Characters that one token stands for, at most."""
        self._byte_level = "ByteLevel" in repr(self._tokenizer.decoder)
        config = read_json(folder / "special_tokens_map.json")
        config |= read_json(folder / "tokenizer_config.json")
        self._special_tokens = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in config.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        self._template = _load_template(folder, config)
        self.eos_ids = self._find_eos_ids(folder)

    def _find_eos_ids(self, folder: Path) -> set[int]:
        ids = [self._tokenizer.token_to_id(self._special_tokens.get("eos_token", ""))]
        for name in ("config.json", "generation_config.json"):
            keys = read_json(folder / name)
            for value in (
                keys.get("eos_token_id"),
                keys.get("text_config", {}).get("eos_token_id"),
            ):
                ids += value if isinstance(value, list) else [value]
        return {id_ for id_ in ids if isinstance(id_, int) and id_ >= 0}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode`, the batch form releases the GIL.
        batch = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(batch[0].ids)

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        if self._template is None:
            raise invalid("messages", "this model has no chat template; send a prompt instead")
        try:
            text = self._template.render(
                messages=messages, add_generation_prompt=True, tools=None, **self._special_tokens
            )
        except Exception as error:  # noqa: BLE001 - a template is a program, and can raise anything
            raise invalid("messages", f"the chat template refused them: {error}") from None
        return self.encode(text, add_special_tokens=False)  # The template writes its own.

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    def token_bytes(self, id_: int) -> bytes:
        """What one token stands for, which may be part of a character."""
        piece: str = self._tokenizer.id_to_token(id_) or ""
        if id_ in self._added:
            return piece.encode()
        if self._byte_level:
            return bytes(_BYTE_OF[character] for character in piece)
        if match := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(match[1])
        return piece.replace("\u2581", " ").encode()


def _load_template(folder: Path, config: dict[str, Any]) -> jinja2.Template | None:
    path = folder / "chat_template.jinja"
    source = path.read_text("utf-8") if path.exists() else config.get("chat_template")
    if isinstance(source, list):
        source = next((item["template"] for item in source if item["name"] == "default"), None)
    if not source:
        return None

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    # These are the settings and helpers that published templates are written against.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    environment.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False} | how)
    # `generation` blocks only mark text for training.
    source = re.sub(r"({%-?\s*)(end)?generation(\s*-?%})", r"\1\2with\3", source)
    try:
        return environment.from_string(source)
    except jinja2.TemplateError as error:
        raise StartupError(f"can't read the chat template in {folder}: {error}") from None
