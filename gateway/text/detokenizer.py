"""Turns an answer's tokens into whole characters, with the tokenizers library's `DecodeStream`.

This adds what that stream lacks: an end, and a bound on the tokens that it decodes again.
"""

import copy
from collections.abc import Mapping, Sequence

from tokenizers.decoders import DecodeStream

from .tokenizer import Tokenizer

REPLACEMENT = "\ufffd"
"""Decoded text ends with this while its last character still lacks bytes."""
TOKENS_PER_CHARACTER = 4
"""This many tokens hold all the bytes of any character."""
MAX_CONTEXT_TOKENS = 16
MAX_PENDING_TOKENS = 16


class IncrementalDetokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        context: Sequence[int] = (),
        skips_special: bool = True,
        stand_ins: Mapping[int, str] | None = None,
    ) -> None:
        """`context` has the tokens of any text that the answer continues."""
        self._tokenizer = tokenizer
        self._skipped_ids = tokenizer.special_ids if skips_special else frozenset()
        self._stand_ins = stand_ins or {}
        self._stream = DecodeStream(self._last_whole_characters(context))
        self._pending_ids: list[int] = []
        """The tokens that the stream has taken since it last gave text."""
        self._num_given = 0
        """How many characters of the pending tokens' text have been returned already."""

    def push(self, token_id: int) -> str:
        """Returns the text that is now certain. A marker's token gives its stand-in."""
        text = self._step(token_id) if self._has_text(token_id) else ""
        if token_id in self._stand_ins:
            marker = self._tokenizer.token_text(token_id)
            if token_id not in self._skipped_ids:
                text = text.removesuffix(marker)
            return text + self._stand_ins[token_id]
        return text

    def finish(self) -> str:
        """Returns the text that is left, in which an unfinished character is REPLACEMENT."""
        return self._pending_text()[self._num_given :]

    def _has_text(self, token_id: int) -> bool:
        """A model's vocabulary may be padded beyond its tokenizer's."""
        return token_id not in self._skipped_ids and token_id < self._tokenizer.size

    def _last_whole_characters(self, context: Sequence[int]) -> list[int]:
        token_ids = list(filter(self._has_text, context[-MAX_CONTEXT_TOKENS:]))
        for start in reversed(range(len(token_ids))):
            text = self._tokenizer.decode(token_ids[start:], skip_special=False)
            if text and not text.endswith(REPLACEMENT):
                return token_ids[start:]
        return []

    def _step(self, token_id: int) -> str:
        text = self._next_text(self._stream, token_id)
        if text is None:
            self._pending_ids.append(token_id)
            return self._shorten() if len(self._pending_ids) >= MAX_PENDING_TOKENS else ""
        if self._pending_ids:
            text = text[self._num_given :]
            self._pending_ids = []
            self._num_given = 0
        return text

    def _next_text(self, stream: DecodeStream, token_id: int) -> str | None:
        try:
            text: str | None = stream.step(self._tokenizer.library, token_id)
        except Exception:  # noqa: BLE001 - the library raises bare Exception
            # With byte fallback, one stray byte turns its whole run of bytes into REPLACEMENT,
            # and the stream refuses to take back the characters that it gave for that run.
            token_ids = [*self._pending_ids, token_id]
            if stream is self._stream:
                self._stream = DecodeStream(self._last_whole_characters(token_ids))
            return self._tokenizer.decode(token_ids, skip_special=False)
        return text

    def _pending_text(self) -> str:
        """A copy of the stream gives it up when a whole character follows."""
        if not self._pending_ids:
            return ""
        letter_id = self._tokenizer.letter_id
        text = self._next_text(copy.copy(self._stream), letter_id) or ""
        return text.removesuffix(self._tokenizer.token_text(letter_id))

    def _shorten(self) -> str:
        """Returns all but the last character, and starts a stream that has only that one."""
        text = self._pending_text()[self._num_given : -1]
        self._pending_ids = self._pending_ids[-TOKENS_PER_CHARACTER:]
        self._stream = DecodeStream(self._pending_ids)
        self._num_given = max(0, len(self._pending_text()) - 1)
        return text
