"""Turns an answer's tokens into text that never splits a character or leaks a stop string."""

from collections.abc import Callable, Sequence

CONTEXT_TOKENS = 4
REPLACEMENT = "\ufffd"


class TextStream:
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
        self._context = list(prompt[-CONTEXT_TOKENS:]) if needs_context else []
        if self._context and decode(self._context).endswith(REPLACEMENT):
            self._context = []
        self._pending: list[int] = []
        self._held = ""
        self.stopped = False
        """Whether a stop string has appeared."""

    def push(self, token_id: int | None, last: bool) -> str:
        """The text that is now certain. None stands for a token whose text is left out."""
        is_plain = not (self._needs_context or self._stops or self._pending)
        if is_plain and token_id is not None:
            new = self._decode([token_id])
            if not new.endswith(REPLACEMENT):
                return new
        if token_id is not None:
            self._pending.append(token_id)
        before = self._decode(self._context)
        new = self._decode(self._context + self._pending)[len(before) :]
        if last or not new.endswith(REPLACEMENT):
            self._held += new
            if new and self._needs_context:
                self._context = self._pending
            self._pending, new = [], ""
        # The whole characters before an unfinished one can already complete a stop string.
        text = self._held + new.rstrip(REPLACEMENT)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        certain = len(self._held) if last else self._first_doubt()
        text, self._held = self._held[:certain], self._held[certain:]
        return text

    def _first_doubt(self) -> int:
        """Where the held text starts to look like the beginning of a stop string."""
        for at in range(len(self._held)):
            if any(stop.startswith(self._held[at:]) for stop in self._stops):
                return at
        return len(self._held)
