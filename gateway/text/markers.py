"""Keeps a marker that has a token of its own apart from text that only spells the same thing.

Between the detokenizer and the output, such a token is one character of the surrogate range,
which no decoded text can hold. The parsers can then work on plain strings.
"""

import re
from collections.abc import Iterable

from .tokenizer import Tokenizer

FIRST_STAND_IN = 0xD800


class Markers:
    def __init__(self, tokenizer: Tokenizer, texts: Iterable[str], skips_special: bool) -> None:
        self.stand_ins: dict[int, str] = {}
        """For each marker's token, the character that stands for it."""
        self._written: dict[int, str] = {}
        self._shown: dict[int, str] = {}
        for text in dict.fromkeys(texts):
            token_id = tokenizer.marker_ids.get(text)
            if token_id is None:
                continue
            code = FIRST_STAND_IN + len(self.stand_ins)
            self.stand_ins[token_id] = chr(code)
            self._written[code] = text
            is_skipped = skips_special and token_id in tokenizer.special_ids
            self._shown[code] = "" if is_skipped else text

    def encode(self, text: str) -> str:
        """Returns the text as it appears in an answer that writes each marker with its token."""
        for code, marker in self._written.items():
            text = text.replace(marker, chr(code))
        return text

    def as_written(self, text: str) -> str:
        """Spells every marker out, as a call's arguments need."""
        return text if text.isascii() else text.translate(self._written)

    def as_shown(self, text: str) -> str:
        """Treats each marker as the tokenizer's own decoding does, which may leave it out."""
        return text if text.isascii() else text.translate(self._shown)


def any_of(texts: Iterable[str]) -> str:
    """Returns a regular expression for the texts. If there are none, it matches nothing."""
    return "|".join(map(re.escape, texts)) or "(?!)"
