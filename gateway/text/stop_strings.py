"""Ends a text at its first stop string, and never lets the beginning of one out early."""

from collections.abc import Sequence

from .markers import Markers


class StopStrings:
    def __init__(self, stops: Sequence[str], markers: Markers, keeps_stop: bool) -> None:
        self._stops = {markers.encode(stop): stop for stop in stops}
        self._stops |= {stop: stop for stop in stops}
        self._keeps_stop = keeps_stop
        self._held_text = ""
        """Text that may be the beginning of a stop string."""
        self.found: str | None = None

    def push(self, text: str, is_last: bool, may_stop: bool) -> str:
        """Returns the text that is now certain. Without `may_stop`, a stop string is plain text."""
        num_old = len(self._held_text)
        text = self._held_text + text
        if may_stop and (match := self._first_match(text, num_old)):
            start, stop = match
            self.found = self._stops[stop]
            return text[: start + len(stop) if self._keeps_stop else start]
        num_certain = len(text) if is_last else self._possible_stop_position(text)
        self._held_text = text[num_certain:]
        return text[:num_certain]

    def _first_match(self, text: str, num_old: int) -> tuple[int, str] | None:
        """Only a stop string that ends in the new text counts."""
        matches = [(text.find(stop, max(0, num_old - len(stop) + 1)), stop) for stop in self._stops]
        return min((match for match in matches if match[0] >= 0), default=None)

    def _possible_stop_position(self, text: str) -> int:
        """Returns where the text starts to look like the beginning of a stop string."""
        for at in range(max(0, len(text) - max(map(len, self._stops))), len(text)):
            if any(stop.startswith(text[at:]) for stop in self._stops):
                return at
        return len(text)
