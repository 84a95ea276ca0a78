"""The model's tokenizer and chat template, without transformers, which would load torch."""

import json
import os
import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import NoReturn

import jinja2
import jinja2.meta
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pdmesh.checkpoint import vocabulary
from pdmesh.checkpoint.fingerprint import tokenizer_digest
from pdmesh.errors import StartupError, invalid

from . import tool_calls
from .request import Chat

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
        self.size = self._tokenizer.get_vocab_size()
        self._alone: dict[int, str] = {}
        self.needs_context = not isinstance(self._tokenizer.decoder, tokenizers.decoders.ByteLevel)
        """Whether a token's text can depend on earlier whole characters, as a space does."""
        self._special_tokens = vocabulary.special_tokens(folder)
        source = _template_source(folder)
        self._template: jinja2.Template | None
        self._template, names = _compile(source, folder) if source else (None, set[str]())
        self._template_options = names - {"messages", "tools", *self._special_tokens}
        self._knows_tools = "tools" in names and tool_calls.OPEN in source
        self.eos_ids = vocabulary.eos_ids(folder, self._tokenizer)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode`, the batch form releases the GIL.
        batch = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(batch[0].ids)

    def render(self, chat: Chat) -> str:
        if self._template is None:
            raise invalid("messages", "this model has no chat template; send a prompt instead")
        if unused := chat.template_options.keys() - self._template_options:
            reason = f"this model's template takes no {min(unused)[:100]}"
            raise invalid("chat_template_kwargs", reason)
        messages, tools = chat.messages, chat.tools.offered if chat.tools.callable else []
        if not self._knows_tools:
            messages, tools = tool_calls.as_plain_messages(messages, tools), []
        given = {"messages": messages, "tools": tool_calls.for_template(tools) or None}
        try:
            return self._template.render(
                {"add_generation_prompt": True, **chat.template_options},
                **given | self._special_tokens,
            )
        except Exception as error:  # noqa: BLE001 - a template is a program, and can raise anything
            raise invalid("messages", f"the chat template refused them: {error}") from None

    def decode(self, ids: Sequence[int], skip_special: bool = True) -> str:
        if len(ids) != 1 or not skip_special:
            return str(self._tokenizer.decode(ids, skip_special_tokens=skip_special))
        if (text := self._alone.get(ids[0])) is None:
            text = self._tokenizer.decode(ids)
            if ids[0] < self.size:
                self._alone[ids[0]] = text
        return text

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


def _template_source(folder: Path) -> str:
    path, config = folder / "chat_template.jinja", vocabulary.tokenizer_config(folder)
    source = path.read_text("utf-8") if path.exists() else config.get("chat_template")
    if isinstance(source, list):
        source = next((item["template"] for item in source if item["name"] == "default"), None)
    return str(source or "")


def _compile(source: str, folder: Path) -> tuple[jinja2.Template, set[str]]:
    """With the variables that it reads."""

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
        names = jinja2.meta.find_undeclared_variables(environment.parse(source))
        return environment.from_string(source), names
    except jinja2.TemplateError as error:
        raise StartupError(f"can't read the chat template in {folder}: {error}") from None
