"""Turns each evaluation's data set into questions, and reads the answer from a reply."""

import math
import random
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from pdmesh.bench.rows import read_rows
from pdmesh.errors import StartupError
from pdmesh.recipes.sections import Evaluation

DEFAULT_SHOTS = 5
LETTERS = "ABCD"
NUMBER = r"-?\d[\d,]*(?:\.\d+)?"
HUB_FILES = {
    "gsm8k": ("openai/gsm8k", "main/test-00000-of-00001.parquet"),
    "gsm8k shots": ("openai/gsm8k", "main/train-00000-of-00001.parquet"),
    "gpqa": ("Idavidrein/gpqa", "gpqa_diamond.csv"),
    "longbench_v2": ("THUDM/LongBench-v2", "data.json"),
}


@dataclass(frozen=True)
class Question:
    prompt: str
    expected: str


@dataclass(frozen=True)
class Task:
    questions: list[Question]
    read_answer: Callable[[str], str | None]
    is_chat: bool = True
    stop: Sequence[str] = ()
    earlier_turns: Sequence[Mapping[str, str]] = ()


def _nothing_as_empty(value: object) -> object:
    """Exporters write an empty cell as null or NaN."""
    is_nan = isinstance(value, float) and math.isnan(value)
    return "" if value is None or is_nan else value


def _not_empty(text: str) -> str:
    if not text.strip():
        raise ValueError("it is empty")
    return text


def _ends_with_number(answer: str) -> str:
    if not re.search(rf"####\s*{NUMBER}\s*$", answer):
        raise ValueError("it must end with #### and a number")
    return answer


Cell = Annotated[str, BeforeValidator(_nothing_as_empty)]
Filled = Annotated[Cell, AfterValidator(_not_empty)]
Letter = Annotated[
    Literal["A", "B", "C", "D"], BeforeValidator(lambda value: str(value).strip().upper())
]


class Row(BaseModel, coerce_numbers_to_str=True):
    pass


class Gsm8kRow(Row):
    question: Filled
    answer: Annotated[Filled, AfterValidator(_ends_with_number)]


class GpqaRow(Row):
    question: Filled = Field(alias="Question")
    right: Filled = Field(alias="Correct Answer")
    wrong_1: Filled = Field(alias="Incorrect Answer 1")
    wrong_2: Filled = Field(alias="Incorrect Answer 2")
    wrong_3: Filled = Field(alias="Incorrect Answer 3")


class LongBenchRow(Row):
    context: Filled
    question: Filled
    choice_A: Cell
    choice_B: Cell
    choice_C: Cell
    choice_D: Cell
    answer: Letter

    @property
    def options(self) -> list[str]:
        return [self.choice_A, self.choice_B, self.choice_C, self.choice_D]

    @model_validator(mode="after")
    def _has_right_answer(self) -> Self:
        if not self.options[LETTERS.index(self.answer)].strip():
            raise ValueError(f"the right answer, choice_{self.answer}, is empty")
        return self


def last_number(text: str) -> str | None:
    """Returns the number after the first ####, or else the last number in the text."""
    marked = re.findall(rf"####\s*\$?({NUMBER})", text)
    numbers = marked[:1] or re.findall(NUMBER, text)
    if not numbers:
        return None
    return f"{Decimal(numbers[-1].replace(',', '')).normalize():f}"


def chosen_letter(text: str) -> str | None:
    found = re.findall(r"(?i:answer)(?: is)?[\s:*$(]*(?:\\boxed\{)?([A-D])\b", text)
    return str(found[-1]) if found else None


def _data_file(given: str | None, name: str) -> Path:
    if given:
        return Path(given)
    from huggingface_hub import hf_hub_download

    repository, file = HUB_FILES[name]
    try:
        return Path(hf_hub_download(repository, file, repo_type="dataset"))
    except Exception as error:  # noqa: BLE001 - the hub's HTTP client has errors of its own
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(
            f"the hub didn't supply {repository} ({cause}); set HF_TOKEN if it is gated, "
            "or name a file with `data`"
        ) from None


def _gsm8k(settings: Evaluation) -> Task:
    rows = list(read_rows(_data_file(settings.data, "gsm8k"), Gsm8kRow))
    shots = []
    count = DEFAULT_SHOTS if settings.shots is None else settings.shots
    if count:
        if settings.data and not settings.shots_data:
            shots = rows[-count:]
            rows = rows[:-count]
        else:
            shots_file = _data_file(settings.shots_data, "gsm8k shots")
            shots = list(read_rows(shots_file, Gsm8kRow))[:count]
        if len(shots) < count or not rows:
            raise StartupError(f"there are too few rows for {count} shots; see `shots`")
    if settings.chat:
        turns = []
        for shot in shots:
            turns.append({"role": "user", "content": shot.question})
            turns.append({"role": "assistant", "content": shot.answer})
        questions = [Question(row.question, str(last_number(row.answer))) for row in rows]
        return Task(questions, last_number, earlier_turns=turns)
    examples = "".join(f"Question: {row.question}\nAnswer: {row.answer}\n\n" for row in shots)
    questions = [
        Question(f"{examples}Question: {row.question}\nAnswer:", str(last_number(row.answer)))
        for row in rows
    ]
    return Task(questions, last_number, is_chat=False, stop=["Question:"])


def _multiple_choice(question: str, options: Sequence[str]) -> str:
    lettered = zip(LETTERS, options, strict=True)
    lines = "\n".join(f"{letter}. {option.strip()}" for letter, option in lettered)
    ending = 'Work it out, and end with a line of the form "Answer: LETTER".'
    return f"{question.strip()}\n\n{lines}\n\n{ending}"


def _gpqa(settings: Evaluation) -> Task:
    questions = []
    for row in read_rows(_data_file(settings.data, "gpqa"), GpqaRow):
        # The question seeds the right answer's place, which is then the same in every run.
        place = random.Random(row.question).randrange(len(LETTERS))
        options = [row.wrong_1, row.wrong_2, row.wrong_3]
        options.insert(place, row.right)
        questions.append(Question(_multiple_choice(row.question, options), LETTERS[place]))
    return Task(questions, chosen_letter)


def _without_middle(text: str, max_characters: int | None) -> str:
    if not max_characters or len(text) <= max_characters:
        return text
    tail = max_characters // 2
    return text[: max_characters - tail] + text[len(text) - tail :]


def _longbench(settings: Evaluation) -> Task:
    questions = []
    for row in read_rows(_data_file(settings.data, "longbench_v2"), LongBenchRow):
        text = _without_middle(row.context, settings.max_context_characters)
        questions.append(
            Question(f"{text}\n\n{_multiple_choice(row.question, row.options)}", row.answer)
        )
    return Task(questions, chosen_letter)


TASKS = {"gsm8k": _gsm8k, "gpqa": _gpqa, "longbench_v2": _longbench}
