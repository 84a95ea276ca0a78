"""One model as the gateway serves it: its name, tokenizer, chat template, grammars and router.

The gateway needs a model's vocabulary and context length, and nothing of its architecture.
"""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from pdmesh.checkpoint.limits import read_limits
from pdmesh.config.settings import GatewaySettings
from pdmesh.errors import Code, RequestError, invalid
from pdmesh.sampling.grammars import Grammars

from .limits import MAX_QUOTED_CHARACTERS
from .request import Chat, Prompt
from .routing.router import Router
from .text.chat_template import ChatTemplate
from .text.tokenizer import Tokenizer

MAX_INLINE_CHARACTERS = 512
"""Passing a text this short to a thread takes longer than tokenizing it."""


class ServedModel:
    def __init__(self, settings: GatewaySettings, folder: Path) -> None:
        limits = read_limits(folder, settings.model, settings.model_overrides)
        self.name = settings.model_name
        self.vocab_size = limits.vocab_size
        self.max_context_length = limits.context_length
        """The checkpoint's own limit. Requests are held to `context_length`."""
        self.tokenizer = Tokenizer(folder)
        self.chat_template = ChatTemplate(folder)
        self.grammars = Grammars(folder, limits.vocab_size)
        self.router = Router(settings, self.tokenizer.digest)

    def context_length(self) -> int:
        """Returns the longest context that a decode worker offers now, or 0 if there is none."""
        return self.router.context_length()

    def check_name(self, name: str | None) -> None:
        """A request that names no model means this one."""
        if name and name != self.name:
            asked = name[:MAX_QUOTED_CHARACTERS]
            message = f"model: {asked!r} is not served here; this gateway serves {self.name!r}"
            raise RequestError(Code.NOT_FOUND, message, "model")

    def check_token_ids(self, token_ids: Sequence[int], field: str) -> None:
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < self.vocab_size:
                reason = f"token {token_id} is outside the vocabulary of {self.vocab_size}"
                raise invalid(field, reason)

    async def tokenize(
        self, prompt: Prompt, field: str, add_special_tokens: bool = True
    ) -> Sequence[int]:
        """`field` is what errors call the prompt."""
        if isinstance(prompt, str):
            return await self._encode(prompt, field, add_special_tokens)
        if isinstance(prompt, Chat):
            text = await asyncio.to_thread(self.chat_template.render, prompt)
            # A chat template writes its own special tokens.
            return await self._encode(text, field, add_special_tokens=False)
        self.check_token_ids(prompt, field)
        return prompt

    async def _encode(self, text: str, field: str, add_special_tokens: bool) -> list[int]:
        """A text that can't fit the context is refused before it costs the time to tokenize."""
        context = self.context_length()
        if context and len(text) > context * self.tokenizer.max_token_characters:
            reason = f"its {len(text)} characters can't fit in the context of {context} tokens"
            raise invalid(field, reason)
        if len(text) <= MAX_INLINE_CHARACTERS:
            return self.tokenizer.encode(text, add_special_tokens)
        return await asyncio.to_thread(self.tokenizer.encode, text, add_special_tokens)

    async def detokenize(self, token_ids: Sequence[int], field: str) -> str:
        self.check_token_ids(token_ids, field)
        return await asyncio.to_thread(self.tokenizer.decode, token_ids, skip_special=False)
