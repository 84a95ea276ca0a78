"""Which tokens a grammar allows next, by llguidance. It loads nothing until it is first used.

What is allowed depends only on the grammar and the answer so far. A matcher is a cache of
that, so no handoff, rejected guess or retraction can advance a grammar wrongly.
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

REMEMBERED_GRAMMARS = 64


class GrammarError(Exception):
    """A grammar is not valid, is too complex, or doesn't allow the answer so far."""


class Grammars:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._folder = folder
        self._vocab_size = vocab_size
        self._lock = threading.Lock()
        self._compiled = functools.lru_cache(REMEMBERED_GRAMMARS)(self._compile)
        self._matchers: dict[int, tuple[LLMatcher, list[int]]] = {}
        """By request, with the tokens that each has taken."""

    @functools.cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer
        from tokenizers import Tokenizer

        try:
            text = (self._folder / "tokenizer.json").read_text("utf-8")
            ends = sorted(eos_ids(self._folder, Tokenizer.from_str(text)))
            return LLTokenizer(text, n_vocab=self._vocab_size, eos_token=ends or None)
        except ValueError as error:
            raise GrammarError(f"this model's tokenizer can't be constrained: {error}") from None

    def special_token(self, text: str) -> int | None:
        """The token that a grammar must name for this text, if it can't spell it."""
        ids = self._tokenizer.tokenize_str(text, parse_special=True)
        return ids[0] if len(ids) == 1 and self._tokenizer.is_special_token(ids[0]) else None

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # Some faults show only now.
        _check(matcher)
        return matcher

    def _start(self, grammar: str) -> "LLMatcher":
        compiled = self._compiled(grammar)
        with self._lock:
            return compiled.deep_copy()

    def prepare(self, grammar: str) -> str:
        """Compiles it, so that no model step need wait for that. Returns why it can't be."""
        try:
            self._compiled(grammar)
        except GrammarError as error:
            return str(error)
        return ""

    def allowed(self, key: int, grammar: str, answer: Sequence[int]) -> NDArray[np.bool_]:
        matcher, taken = self._matchers.get(key, (None, []))
        if matcher is None or taken != answer[: len(taken)]:
            matcher, taken = self._start(grammar), []
        self._matchers[key] = matcher, list(answer)
        matcher.consume_tokens(list(answer[len(taken) :]))
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        _check(matcher)
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)

    def keep_only(self, keys: Collection[int]) -> None:
        self._matchers = {key: value for key, value in self._matchers.items() if key in keys}


def _check(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        raise GrammarError(matcher.get_error().partition("\n")[0][:300])
