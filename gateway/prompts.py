"""Turns prompts into tokens, and refuses those that are too long before that costs much."""

import asyncio
from collections.abc import Sequence

from pdmesh.errors import invalid

from .request import Chat, Prompt
from .router import Router
from .tokenizer import Tokenizer

INLINE_CHARACTERS = 512
"""Passing a text this short to a thread takes longer than tokenizing it."""


class Prompts:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, router: Router) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._router = router

    def check_ids(self, field: str, ids: Sequence[int]) -> None:
        for id_ in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= id_ < self._vocab_size:
                raise invalid(field, f"token {id_} is outside the vocabulary of {self._vocab_size}")

    async def text(self, prompt: str | Chat) -> str:
        if isinstance(prompt, str):
            return prompt
        return await asyncio.to_thread(self._tokenizer.render, prompt)

    async def tokenize(self, prompt: Prompt, field: str, add_special: bool = True) -> Sequence[int]:
        """A chat template writes its own special tokens."""
        if not isinstance(prompt, str | Chat):
            self.check_ids(field, prompt)
            return prompt
        text, context = await self.text(prompt), self._router.context_length()
        if 0 < context * self._tokenizer.longest_token < len(text):
            reason = f"its {len(text)} characters can't fit in the context of {context} tokens"
            raise invalid(field, reason)
        add_special = add_special and isinstance(prompt, str)
        if len(text) <= INLINE_CHARACTERS:
            return self._tokenizer.encode(text, add_special)
        return await asyncio.to_thread(self._tokenizer.encode, text, add_special)

    async def detokenize(self, ids: Sequence[int], field: str) -> str:
        self.check_ids(field, ids)
        return await asyncio.to_thread(self._tokenizer.decode, ids, skip_special=False)
