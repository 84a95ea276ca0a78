"""Says which tokens a grammar allows next. It loads llguidance only when it is first used.

What is allowed depends only on the grammar and the answer so far. A matcher only caches that
state, so no handoff, rejected draft token or retraction can advance a grammar wrongly.
"""

import functools
import threading
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from pdmesh.checkpoint.vocabulary import eos_ids

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_CACHED_GRAMMARS = 64
MAX_ERROR_CHARACTERS = 300


class GrammarError(Exception):
    """A grammar is not valid, is too complex, or doesn't allow the answer so far."""


class Grammars:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._folder = folder
        self._vocab_size = vocab_size
        self._lock = threading.Lock()
        self._compiled = functools.lru_cache(MAX_CACHED_GRAMMARS)(self._compile)
        self._matchers: dict[int, tuple[LLMatcher, list[int]]] = {}
        """Each sequence's matcher and the tokens that it has consumed, by the sequence's key."""

    @functools.cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer
        from tokenizers import Tokenizer

        try:
            text = (self._folder / "tokenizer.json").read_text("utf-8")
            eos_tokens = sorted(eos_ids(self._folder, Tokenizer.from_str(text)))
            return LLTokenizer(text, n_vocab=self._vocab_size, eos_token=eos_tokens or None)
        except ValueError as error:
            raise GrammarError(f"this model's tokenizer can't be constrained: {error}") from None

    def special_token(self, text: str) -> int | None:
        """Returns the id if this text is one special token, which a grammar can't spell out."""
        ids = self._tokenizer.tokenize_str(text, parse_special=True)
        return ids[0] if len(ids) == 1 and self._tokenizer.is_special_token(ids[0]) else None

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # Some errors in a grammar show only in its first mask.
        _raise_if_failed(matcher)
        return matcher

    def _new_matcher(self, grammar: str) -> "LLMatcher":
        compiled = self._compiled(grammar)
        with self._lock:
            return compiled.deep_copy()

    def prepare(self, grammar: str) -> str:
        """Compiles a grammar, so that no model step waits for that. Returns the error, if any."""
        try:
            self._compiled(grammar)
        except GrammarError as error:
            return str(error)
        return ""

    def allowed(self, key: int, grammar: str, answer: Sequence[int]) -> NDArray[np.bool_]:
        """Returns a mask of the tokens that may follow the answer so far of the sequence `key`."""
        matcher, consumed = self._matchers.get(key, (None, []))
        if matcher is None or consumed != answer[: len(consumed)]:
            matcher = self._new_matcher(grammar)
            consumed = []
        self._matchers[key] = matcher, list(answer)
        matcher.consume_tokens(list(answer[len(consumed) :]))
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        _raise_if_failed(matcher)
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)

    def keep_only(self, keys: Collection[int]) -> None:
        """Drops the matchers of all other sequences."""
        self._matchers = {key: value for key, value in self._matchers.items() if key in keys}


def _raise_if_failed(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        raise GrammarError(matcher.get_error().partition("\n")[0][:MAX_ERROR_CHARACTERS])
