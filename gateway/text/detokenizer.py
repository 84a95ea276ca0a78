"""Turns an answer's tokens into text that never splits a character or leaks a stop string."""

from collections.abc import Callable, Sequence

CONTEXT_TOKENS = 4
"""This many tokens hold all the bytes of any character."""
MAX_PENDING_TOKENS = 8
REPLACEMENT = "\ufffd"
"""Decoded text ends with this while its last character still lacks bytes."""


class IncrementalDetokenizer:
    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        prompt: Sequence[int],
        stops: Sequence[str],
        needs_context: bool = True,
    ) -> None:
        self._decode = decode
        self._stops = stops
        self._needs_context = needs_context
        self._context_ids = list(prompt[-CONTEXT_TOKENS:]) if needs_context else []
        """Earlier tokens, which are decoded again because new text can depend on them."""
        if self._context_ids and decode(self._context_ids).endswith(REPLACEMENT):
            self._context_ids = []
        self._pending_ids: list[int] = []
        """Tokens whose text doesn't end with a whole character yet."""
        self._is_context_unfinished = False
        """Whether the context's last character lacks bytes, and so has not been given out."""
        self._held_text = ""
        """Text that may be the beginning of a stop string."""
        self.has_stopped = False
        """Whether a stop string has appeared."""

    def push(self, token_id: int | None, is_last: bool) -> str:
        """Returns the text that is now certain. None stands for a token whose text is left out."""
        stands_alone = not (
            self._needs_context or self._stops or self._pending_ids or self._context_ids
        )
        if stands_alone and token_id is not None:
            new_text = self._decode([token_id])
            if not new_text.endswith(REPLACEMENT):
                return new_text
        if token_id is not None:
            self._pending_ids.append(token_id)
        context_text = self._decode(self._context_ids)
        if self._is_context_unfinished:
            context_text = context_text[:-1]
        new_text = self._decode(self._context_ids + self._pending_ids)[len(context_text) :]
        if is_last or not new_text.endswith(REPLACEMENT):
            self._held_text += new_text
            if new_text:
                self._context_ids = self._pending_ids if self._needs_context else []
                self._is_context_unfinished = False
            self._pending_ids = []
            new_text = ""
        elif len(self._pending_ids) >= MAX_PENDING_TOKENS:
            self._held_text += new_text[:-1]
            self._keep_only_last_character()
            new_text = ""
        # The whole characters before an unfinished one can already complete a stop string.
        text = self._held_text + new_text.rstrip(REPLACEMENT)
        if stop_positions := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(stop_positions)]
        num_certain = len(self._held_text) if is_last else self._possible_stop_position()
        certain_text = self._held_text[:num_certain]
        self._held_text = self._held_text[num_certain:]
        return certain_text

    def _keep_only_last_character(self) -> None:
        """An answer that keeps ending inside a character would else be decoded whole each time."""
        token_ids = self._context_ids + self._pending_ids
        # A special token has no text. A space has some at least when it comes second.
        with_text = [token_id for token_id in token_ids if self._decode([token_id] * 2)]
        self._context_ids = with_text[-CONTEXT_TOKENS:]
        self._is_context_unfinished = True
        self._pending_ids = []

    def _possible_stop_position(self) -> int:
        """Returns where the held text starts to look like the beginning of a stop string."""
        for at in range(len(self._held_text)):
            if any(stop.startswith(self._held_text[at:]) for stop in self._stops):
                return at
        return len(self._held_text)
