"""The model's tokenizer, without transformers, which would load torch."""

import functools
import os
import random
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import tokenizers

from pdmesh.checkpoint import vocabulary
from pdmesh.checkpoint.fingerprint import tokenizer_digest
from pdmesh.errors import StartupError

SENTENCEPIECE_SPACE = "\u2581"
MAX_CACHED_TOKENS = 1 << 14
PIECE_CHARACTERS = 1 << 14
MAX_TOKENS_PER_CUT = 32
"""Cutting a text in two adds a few tokens, where a word is split. It never adds this many."""
MAX_SAMPLES = 128
SAMPLE_CHARACTERS = 64
MIN_SAMPLE_SPACING = 1024
ESTIMATE_MARGIN = 1.25


def _bytes_by_character() -> dict[str, int]:
    """A byte-level vocabulary spells a byte as itself if it is printable, else as U+0100 and up."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    unprintable = [byte for byte in range(256) if byte not in printable]
    stand_ins = {chr(0x100 + index): byte for index, byte in enumerate(unprintable)}
    return {chr(byte): byte for byte in printable} | stand_ins


_BYTE_OF = _bytes_by_character()


def _is_marker(token: tokenizers.AddedToken) -> bool:
    return bool(token.special or (token.content.startswith("<") and token.content.endswith(">")))


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # The workers need the cores.
        try:
            self.library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # noqa: BLE001 - the library raises bare Exception
            raise StartupError(f"can't read {folder / 'tokenizer.json'}: {error}") from None
        self.library.no_truncation()
        self.library.no_padding()
        self.digest = tokenizer_digest(folder)
        ids_by_spelling = self.library.get_vocab()
        self.size: int = 1 + max(ids_by_spelling.values())
        self.eos_ids = vocabulary.eos_ids(folder, self.library)
        bos = vocabulary.special_tokens(folder).get("bos_token", "")
        self.bos_id: int | None = self.library.token_to_id(bos)
        self._library_adds_bos = self.library.encode("").ids[:1] == [self.bos_id]
        self._adds_bos = vocabulary.adds_bos(folder)
        self.max_token_characters = max(map(len, ids_by_spelling))
        """The most characters that one token stands for."""
        self._added_tokens = self.library.get_added_tokens_decoder()
        added = self._added_tokens.items()
        self.special_ids = frozenset(token_id for token_id, token in added if token.special)
        self.marker_ids: dict[str, int] = {
            token.content: token_id for token_id, token in added if _is_marker(token)
        }
        """The tokens that llguidance never takes for text, by their texts."""
        self.letter_id = self.encode("a", add_special_tokens=False)[-1]
        """Some token that ends with a whole character."""
        self._is_byte_level = "ByteLevel" in repr(self.library.decoder)
        self.token_bytes = functools.lru_cache(MAX_CACHED_TOKENS)(self._token_bytes)
        self.token_text = functools.lru_cache(MAX_CACHED_TOKENS)(self._token_text)

    def __reduce__(self) -> tuple[Callable[[Path], "Tokenizer"], tuple[Path]]:
        """A job carries only the folder, and the process that runs it has its own tokenizer."""
        return load_tokenizer, (self._folder,)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike the library's `encode`, its batch form releases the GIL.
        batch = self.library.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        token_ids = list(batch[0].ids)
        return self._with_intended_bos(token_ids) if add_special_tokens else token_ids

    def _with_intended_bos(self, token_ids: list[int]) -> list[int]:
        """`add_bos_token` wins over tokenizer.json. A text's own BOS is left as its only one."""
        if self._adds_bos is False and self._library_adds_bos:
            return token_ids[1:]
        if self._adds_bos and self.bos_id is not None and token_ids[:1] != [self.bos_id]:
            return [self.bos_id, *token_ids]
        return token_ids

    def surely_exceeds(self, text: str, max_tokens: int) -> bool:
        """Counts a text's tokens piece by piece, and stops once it has clearly more than these.

        A text that seems to fit is not counted, since it is about to be tokenized whole.
        """
        if len(text) <= PIECE_CHARACTERS or len(text.encode()) <= max_tokens:
            return False
        if self._estimate_tokens(text) <= ESTIMATE_MARGIN * max_tokens:
            return False
        num_tokens = 0
        for start in range(0, len(text), PIECE_CHARACTERS):
            piece = text[start : start + PIECE_CHARACTERS]
            num_tokens += len(self.encode(piece, add_special_tokens=False)) - MAX_TOKENS_PER_CUT
            if num_tokens > max_tokens:
                return True
        return False

    def _estimate_tokens(self, text: str) -> float:
        """The samples are at random places, so that no text can be made to hide its tokens."""
        spacing = max(MIN_SAMPLE_SPACING, len(text) // MAX_SAMPLES)
        starts = [at + random.randrange(spacing) for at in range(0, len(text), spacing)]
        sample = "".join(text[start : start + SAMPLE_CHARACTERS] for start in starts)
        return len(self.encode(sample, add_special_tokens=False)) * len(text) / len(sample)

    def decode(self, token_ids: Sequence[int], skip_special: bool = True) -> str:
        return str(self.library.decode(token_ids, skip_special_tokens=skip_special))

    def _token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    def _token_bytes(self, token_id: int) -> bytes:
        """Returns the bytes that one token stands for, which may be part of a character."""
        spelling: str = self.library.id_to_token(token_id) or ""
        if token_id in self._added_tokens:
            return spelling.encode()
        if self._is_byte_level:
            return bytes(_BYTE_OF[character] for character in spelling)
        if byte_fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", spelling):
            return bytes.fromhex(byte_fallback[1])
        return spelling.replace(SENTENCEPIECE_SPACE, " ").encode()


@functools.cache
def load_tokenizer(folder: Path) -> Tokenizer:
    return Tokenizer(folder)
