"""Splits the thought off the beginning of an answer."""

from ..answer_parts import AnswerParts
from ..cursor import Cursor, Reading, TrimmedText
from ..markers import Markers
from .call_reader import CallReader
from .formats import OutputFormat, ReasoningFormat


class ThoughtReader:
    def __init__(self, output_format: OutputFormat, markers: Markers, parts: AnswerParts) -> None:
        assert output_format.reasoning is not None
        self._output_format = output_format
        self._markers = markers
        self._cursor = Cursor(markers)
        self._thought = TrimmedText(parts.add_reasoning)
        self._answer: list[str] = []
        self._is_cut_off = False
        # Under a grammar, a call within the thought would have escaped its schema.
        calls = None if output_format.is_constrained else output_format.calls
        self._openers = calls.openers if calls else ()
        self.is_thinking = output_format.begins_in_thought
        self._reading = self._read(output_format.reasoning)

    def push(self, text: str, is_last: bool, is_cut_off: bool) -> str:
        """Adds any reasoning to the parts, and returns the text that follows the thought."""
        self._is_cut_off = is_cut_off
        self._cursor.feed(text, is_last)
        next(self._reading, None)
        answer = "".join(self._answer)
        self._answer.clear()
        return answer

    def _read(self, reasoning: ReasoningFormat) -> Reading[None]:
        cursor = self._cursor
        if not self.is_thinking:
            space = yield from cursor.take_run()
            if not (yield from cursor.skip(reasoning.start)):
                self._answer.append(space)
                yield from cursor.until(self._answer.append)
                return
            self.is_thinking = True
        if not self._output_format.continues_thought:
            yield from cursor.take_run()
        yield from cursor.until(self._thought.write, reasoning.end, *self._openers)
        # From an opener on, the thought is held until it is clear whether its calls are meant.
        held: list[str] = []
        yield from cursor.until(held.append, reasoning.end)
        yield from cursor.skip(reasoning.end)
        self.is_thinking = False
        yield from cursor.take_run()
        if held:
            is_draft = (yield from cursor.peek(*self._openers)) is not None
            self._settle("".join(held), is_draft)
        yield from self._read_answer(reasoning)

    def _read_answer(self, reasoning: ReasoningFormat) -> Reading[None]:
        cursor = self._cursor
        if reasoning.answer_start and (yield from cursor.skip(reasoning.answer_start)):
            yield from cursor.take_run()
            yield from cursor.until(self._answer.append, reasoning.answer_end)
            yield from cursor.skip(reasoning.answer_end)
        yield from cursor.until(self._answer.append)

    def _settle(self, held: str, is_draft: bool) -> None:
        """Calls that end a thought are the answer's, unless the answer begins with its own."""
        last_opener = max(held.rfind(self._markers.encode(opener)) for opener in self._openers)
        starts = [] if is_draft else [0, last_opener]
        start = next((at for at in starts if self._has_only_calls(held[at:])), len(held))
        self._thought.write(held[:start])
        self._answer.append(held[start:])

    def _has_only_calls(self, text: str) -> bool:
        parts = AnswerParts(self._markers)
        is_cut_off = self._is_cut_off and self._cursor.was_cut_short
        CallReader(self._output_format, self._markers, parts).push(text, True, is_cut_off)
        return parts.num_calls > 0 and not parts.has_text
