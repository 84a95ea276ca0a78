"""Turns an answer's tokens into text that never splits a character or leaks a stop string."""

from collections.abc import Callable, Sequence

CONTEXT_TOKENS = 4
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
        self._held_text = ""
        """Text that may be the beginning of a stop string."""
        self.has_stopped = False
        """Whether a stop string has appeared."""

    def push(self, token_id: int | None, is_last: bool) -> str:
        """Returns the text that is now certain. None stands for a token whose text is left out."""
        stands_alone = not (self._needs_context or self._stops or self._pending_ids)
        if stands_alone and token_id is not None:
            new_text = self._decode([token_id])
            if not new_text.endswith(REPLACEMENT):
                return new_text
        if token_id is not None:
            self._pending_ids.append(token_id)
        context_text = self._decode(self._context_ids)
        new_text = self._decode(self._context_ids + self._pending_ids)[len(context_text) :]
        if is_last or not new_text.endswith(REPLACEMENT):
            self._held_text += new_text
            if new_text and self._needs_context:
                self._context_ids = self._pending_ids
            self._pending_ids = []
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

    def _possible_stop_position(self) -> int:
        """Returns where the held text starts to look like the beginning of a stop string."""
        for at in range(len(self._held_text)):
            if any(stop.startswith(self._held_text[at:]) for stop in self._stops):
                return at
        return len(self._held_text)
