"""Data sets, traces, and the figures made from timings."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from pdmesh.bench import datasets
from pdmesh.bench.evaluate import Evaluator
from pdmesh.bench.load import Timing
from pdmesh.bench.sweep import Sweep, figures
from pdmesh.bench.traces import PlannedRequest
from pdmesh.client.gateway import GatewayError, ModelCard
from pdmesh.errors import StartupError
from pdmesh.recipes.sections import Benchmark, Evaluation

SUMS = [
    {"question": f'What is {n} €, "twice"?\u2028', "answer": f"Add.\n#### {2000 * n:,}"}
    for n in range(4)
]


def task(name, path, **settings):
    return datasets.TASKS[name](Evaluation(task=name, data=str(path), **settings))


def save(path, rows):
    if path.suffix == ".csv":
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            table = csv.DictWriter(file, rows[0])
            table.writeheader()
            table.writerows(rows)
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=1))
    else:
        path.write_text(
            "".join(json.dumps(r, ensure_ascii=False) + "\r\n\r\n" for r in rows), "utf-8-sig"
        )
    return path


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_every_file_format_gives_the_same_questions_and_none_is_among_its_shots(tmp_path, suffix):
    questions = task("gsm8k", save(tmp_path / f"data.{suffix}", SUMS), shots=1).questions
    assert [question.expected for question in questions] == ["0", "2000", "4000"]
    shot, asked = (f"Question: {SUMS[at]['question']}\nAnswer:" for at in (3, 1))
    assert questions[1].prompt == f"{shot} Add.\n#### 6,000\n\n{asked}"
    chat = task("gsm8k", tmp_path / f"data.{suffix}", shots=1, chat=True)
    assert [turn["content"] for turn in chat.earlier_turns] == list(SUMS[3].values())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            '{"question": "a", "answer": "#### 1"}\n{"question": "b"}',
            "line 2: answer: field required",
        ),
        ('{"question": "a", "answer": "one"}', "line 1: answer"),
        ("{", "line 1: invalid JSON"),
        ("\n", "has no rows"),
    ],
)
def test_a_bad_row_of_a_data_set_is_named(tmp_path, text, expected):
    (tmp_path / "data.jsonl").write_text(text)
    with pytest.raises(StartupError, match=expected):
        task("gsm8k", tmp_path / "data.jsonl", shots=0)


GPQA_HEADER = ["Question", "Correct Answer", *(f"Incorrect Answer {n}" for n in (1, 2, 3))]
GPQA_ROWS = [
    ['Which; of "these",\nis noble?', "Neon", "None", "NA", "007"],
    ["Which\tis larger?", "1.10", "1e3", "TRUE", "1,5"],
]


def gpqa_table(separator=",", header=GPQA_HEADER, rows=GPQA_ROWS):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


SAVED_GPQA = {
    "semicolons.csv": gpqa_table(";"),
    "tabs.csv": gpqa_table("\t"),
    "tabs.TSV": gpqa_table("\t"),
    "tabs.txt": gpqa_table("\t"),
    "upper-case.csv": gpqa_table(header=[name.upper() for name in GPQA_HEADER]),
    "spaces.csv": gpqa_table(header=[f" {name} " for name in GPQA_HEADER]),
    "underscores.csv": gpqa_table(header=[name.replace(" ", "_") for name in GPQA_HEADER]),
    "windows.csv": "\ufeff" + gpqa_table().replace("\n", "\r\n"),
    "title.csv": '[draft] GPQA, "diamond\nsep=;\n\n' + gpqa_table(";"),
    "empty-rows.csv": gpqa_table(rows=[[], GPQA_ROWS[0], [" ", "", ""], GPQA_ROWS[1], [""] * 9]),
    "joined.csv": gpqa_table(rows=GPQA_ROWS[:1]) + gpqa_table(rows=GPQA_ROWS[1:]),
    "lower-case.json": json.dumps(
        [dict(zip(map(str.lower, GPQA_HEADER), row, strict=True)) for row in GPQA_ROWS]
    ),
}


@pytest.mark.parametrize("name", SAVED_GPQA)
def test_gpqa_gives_the_same_questions_however_it_was_saved(tmp_path, name):
    (tmp_path / "clean.csv").write_text(gpqa_table())
    (tmp_path / name).write_bytes(SAVED_GPQA[name].encode())
    questions = task("gpqa", tmp_path / name).questions
    assert questions == task("gpqa", tmp_path / "clean.csv").questions
    for question, (asked, right, *wrong) in zip(questions, GPQA_ROWS, strict=True):
        assert question.prompt.startswith(asked)
        assert f"\n{question.expected}. {right}\n" in question.prompt
        assert all(f". {option}\n" in question.prompt for option in wrong)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (gpqa_table(rows=[GPQA_ROWS[0], ["", *"abcd"]]), "line 4: Question: it is empty"),
        (gpqa_table(rows=[["Two\nlines?", " ", *"bcd"]]), "line 2: Correct Answer: it is empty"),
        ("Title\n" + gpqa_table(";", GPQA_HEADER[1:]), "line 2: the header has no column Question"),
        (gpqa_table(header=[*GPQA_HEADER, "Question"]), "both name Question"),
        (gpqa_table() + "So, what?,a,b,c,d", "line 5: it has 6 cells, and the header has 5"),
        (gpqa_table() + '"Open,a,b,c,d\nmore\n', "line 5: .*check its quotes"),
        ("a,b\n1,2\n", "no header with Question, Correct Answer"),
        (gpqa_table().encode("utf-16"), "in UTF-8"),
    ],
)
def test_a_bad_table_is_refused_with_its_line_and_cause(tmp_path, content, expected):
    (tmp_path / "data.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(StartupError, match=expected):
        task("gpqa", tmp_path / "data.csv")


@pytest.mark.parametrize("empty", ["", " \n", None, float("nan")])
@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("gsm8k", "question"),
        ("gsm8k", "answer"),
        ("gpqa", "Question"),
        ("gpqa", "Correct Answer"),
        ("longbench_v2", "question"),
        ("longbench_v2", "answer"),
        ("longbench_v2", "choice_C"),
    ],
)
def test_an_empty_question_or_right_answer_is_an_error_with_the_line(tmp_path, name, column, empty):
    choices = {f"choice_{letter}": letter for letter in "ABCD"}
    row = {
        "gsm8k": SUMS[0],
        "gpqa": dict(zip(GPQA_HEADER, GPQA_ROWS[0], strict=True)),
        "longbench_v2": {"context": "Text", "question": "Which?", "answer": "c", **choices},
    }[name]
    with pytest.raises(StartupError, match=f"line 3: .*{column}"):
        task(name, save(tmp_path / "data.jsonl", [row, row | {column: empty}]), shots=0)


def test_gpqa_moves_the_right_answer_about_and_longbench_keeps_both_ends(tmp_path):
    wrong = {f"Incorrect Answer {n}": f"wrong {n}" for n in (1, 2, 3)}
    rows = [{"Question": f"Which, {n}?", "Correct Answer": "right", **wrong} for n in range(30)]
    questions = task("gpqa", save(tmp_path / "data.csv", rows)).questions
    assert {question.expected for question in questions} == {*"ABCD"}
    assert all(f"\n{question.expected}. right\n" in question.prompt for question in questions)
    row = {"context": "abcdefghij", "question": "?", "answer": "C"} | {
        f"choice_{x}": x for x in "ABCD"
    }
    (question,) = task(
        "longbench_v2", save(tmp_path / "data.json", [row]), max_context_characters=5
    ).questions
    assert (question.prompt[:7], question.expected) == ("abcij\n\n", "C")


@pytest.mark.parametrize(
    ("read", "text", "answer"),
    [
        (datasets.last_number, "3 + 4 = 7\n#### $1,200.50\nNext, 9", "1200.5"),
        (datasets.last_number, "So she has -18.", "-18"),
        (datasets.last_number, "100.00", "100"),
        (datasets.last_number, "none", None),
        (datasets.chosen_letter, "Answer: A? No. **Answer:** (C)", "C"),
        (datasets.chosen_letter, r"The answer is $\boxed{B}$", "B"),
        (datasets.chosen_letter, "Answer: Both", None),
    ],
)
def test_an_answer_is_read_from_a_reply(read, text, answer):
    assert read(text) == answer


def test_goodput_counts_requests_within_the_ttft_and_itl_limits():
    arrivals = [[0.1, 0.2, 0.3], [0.6, 0.7, 0.8], [0.1, 0.2, 0.5], [0.5]]
    timings = [(PlannedRequest(None, 10, 3), Timing(0.0, own, len(own))) for own in arrivals]
    found = figures(timings, 2.0, Benchmark(ttft_limit_ms=500, gap_limit_ms=150))
    assert (found["goodput_per_s"], found["output_tokens_per_s"], found["input_tokens_per_s"]) == (
        1,
        5,
        20,
    )
    assert [found["first_token_p50_ms"], found["gap_max_ms"]] == pytest.approx([300, 300])


def test_a_rate_spaces_requests_and_a_ratio_varies_their_lengths():
    requests = list(
        Sweep(Benchmark(requests=2000, length_ratio=0.5, input_len=8, seed=0))._drawn(None, 50)
    )
    assert requests[-1].due_s == pytest.approx(40, rel=0.1)
    assert {request.input_len for request in requests} == {4, 5, 6, 7, 8}


async def test_accuracy_counts_a_failed_request_as_a_wrong_answer(tmp_path):
    class Server:
        async def post(self, path, body):
            n = int(body["prompt"].split()[3])
            if n == 3:
                raise GatewayError("lost")
            return {"choices": [{"text": f" ${min(n, 1) * 2000:,}.", "finish_reason": "stop"}]}

    settings = Evaluation(task="gsm8k", data=str(save(tmp_path / "data.json", SUMS)), shots=0)
    scores = await Evaluator(settings).run(Server(), ModelCard("model", None))
    assert [item["is_right"] for item in scores["items"]] == [True, True, False, False]
    assert (scores["accuracy"], scores["failed"], scores["error"]) == (0.5, 1, "lost")
