"""Data sets, traces, and the figures made from timings."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from pdmesh.bench import datasets
from pdmesh.bench.evaluate import Evaluator
from pdmesh.bench.load import Timing
from pdmesh.bench.sweep import PlannedRequest, Sweep, figures
from pdmesh.client.gateway import GatewayError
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
        ("{", "line 1: invalid json"),
        ("\n", "has no rows"),
    ],
)
def test_a_bad_row_of_a_data_set_is_named(tmp_path, text, expected):
    (tmp_path / "data.jsonl").write_text(text)
    with pytest.raises(StartupError, match=expected):
        task("gsm8k", tmp_path / "data.jsonl", shots=0)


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
        async def get(self, path):
            return {"data": [{}]}

        async def post(self, path, body):
            n = int(body["prompt"].split()[3])
            if n == 3:
                raise GatewayError("lost")
            return {"choices": [{"text": f" ${min(n, 1) * 2000:,}.", "finish_reason": "stop"}]}

    settings = Evaluation(task="gsm8k", data=str(save(tmp_path / "data.json", SUMS)), shots=0)
    scores = await Evaluator(settings).run(Server(), "model")
    assert [item["is_right"] for item in scores["items"]] == [True, True, False, False]
    assert (scores["accuracy"], scores["failed"], scores["error"]) == (0.5, 1, "lost")
