"""The model's tokenizer, without transformers, which would load torch."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import tokenizers

from pdmesh.checkpoint import vocabulary
from pdmesh.checkpoint.fingerprint import tokenizer_digest
from pdmesh.errors import StartupError

SENTENCEPIECE_SPACE = "\u2581"


def _bytes_by_character() -> dict[str, int]:
    """A byte-level vocabulary spells a byte as itself if it is printable, else as U+0100 and up."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    unprintable = [byte for byte in range(256) if byte not in printable]
    stand_ins = {chr(0x100 + index): byte for index, byte in enumerate(unprintable)}
    return {chr(byte): byte for byte in printable} | stand_ins


_BYTE_OF = _bytes_by_character()


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # The workers need the cores.
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # noqa: BLE001 - the library raises bare Exception
            raise StartupError(f"can't read {folder / 'tokenizer.json'}: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.digest = tokenizer_digest(folder)
        self.size = self._tokenizer.get_vocab_size()
        self.eos_ids = vocabulary.eos_ids(folder, self._tokenizer)
        self.max_token_characters = max(map(len, self._tokenizer.get_vocab()))
        """The most characters that one token stands for."""
        self.needs_context = not isinstance(self._tokenizer.decoder, tokenizers.decoders.ByteLevel)
        """Whether a token's text can depend on earlier whole characters, as a space does."""
        self._added_tokens = self._tokenizer.get_added_tokens_decoder()
        self._is_byte_level = "ByteLevel" in repr(self._tokenizer.decoder)
        self._single_token_texts: dict[int, str] = {}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike the library's `encode`, its batch form releases the GIL.
        batch = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(batch[0].ids)

    def decode(self, token_ids: Sequence[int], skip_special: bool = True) -> str:
        """Streams decode one token at a time, so the text of a single token is remembered."""
        if len(token_ids) != 1 or not skip_special:
            return str(self._tokenizer.decode(token_ids, skip_special_tokens=skip_special))
        token_id = token_ids[0]
        text = self._single_token_texts.get(token_id)
        if text is None:
            text = self._tokenizer.decode(token_ids)
            if token_id < self.size:
                self._single_token_texts[token_id] = text
        return text

    def token_bytes(self, token_id: int) -> bytes:
        """Returns the bytes that one token stands for, which may be part of a character."""
        spelling: str = self._tokenizer.id_to_token(token_id) or ""
        if token_id in self._added_tokens:
            return spelling.encode()
        if self._is_byte_level:
            return bytes(_BYTE_OF[character] for character in spelling)
        if byte_fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", spelling):
            return bytes.fromhex(byte_fallback[1])
        return spelling.replace(SENTENCEPIECE_SPACE, " ").encode()
