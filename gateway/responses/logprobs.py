"""Finds the tokens that a message's text came from, and writes their logprobs."""

import orjson

from pdmesh.v1.sampling_pb2 import Token, TokenLogprob

from ..openai.replies import LOWEST_LOGPROB
from ..request import Json
from ..text.tokenizer import Tokenizer


class PendingTokens:
    """The tokens that have given no text yet, such as a marker or the first half of a character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._tokens: list[Token] = []

    def add(self, token: Token) -> None:
        self._tokens.append(token)

    def clear(self) -> None:
        self._tokens.clear()

    def drop_before(self, text: str) -> None:
        """Drops the tokens of the markers and space before a message that begins with this text."""
        spellings = [self._tokenizer.token_bytes(token.id) for token in self._tokens]
        num_bytes_before = b"".join(spellings).rfind(text.encode())
        for index, spelling in enumerate(spellings):
            num_bytes_before -= len(spelling)
            if num_bytes_before < 0:
                del self._tokens[:index]
                return

    def take_logprobs(self) -> list[bytes]:
        """Returns each token's entry, as JSON."""
        entries = [
            self._entry(token) | {"top_logprobs": list(map(self._entry, token.top))}
            for token in self._tokens
        ]
        self.clear()
        # The copy has the text's size, where orjson's own result has that of its larger buffer.
        return [bytes(memoryview(orjson.dumps(entry))) for entry in entries]

    def _entry(self, token: Token | TokenLogprob) -> Json:
        return {
            "token": self._tokenizer.token_text(token.id),
            "logprob": max(LOWEST_LOGPROB, token.logprob),
            "bytes": list(self._tokenizer.token_bytes(token.id)),
        }
