"""`pdmesh bench sweep` and `pdmesh eval` against a running mesh."""

import json

import pytest

from tests.support.processes import run_cli


def run_job(mesh, folder, *arguments, code=0):
    before = mesh.workers()["prefill-0"]["prompt_tokens_computed"]
    done = run_cli(*arguments, "--url", mesh.url, "--output", folder)
    assert done.returncode == code, done.stderr
    computed = mesh.workers()["prefill-0"]["prompt_tokens_computed"] - before
    return json.loads((folder / "result.json").read_text()), computed


@pytest.mark.parametrize(
    ("phase", "output_len", "computed"), [("prefill", 1, 8 + 5 * 100), ("decode", 6, 100 + 5 * 4)]
)
def test_a_sweep_measures_prefill_or_decode_alone_at_a_rate(
    mesh, tmp_path, phase, output_len, computed
):
    load = "--input-len=100", "--output-len=6", "--requests=5", "--rate=20", "--vocab-size=300"
    result, found = run_job(mesh, tmp_path, "bench", "sweep", *load, f"--phase={phase}")
    (point,) = result["benchmark"]["points"]
    assert point["output_tokens_per_s"] * point["duration_s"] == pytest.approx(5 * output_len)
    assert (found, point["rate"], point["concurrency"]) == (computed, 20, None)


def test_a_replayed_trace_keeps_its_times_and_prefixes_and_fails_on_a_failed_request(
    mesh, tmp_path
):
    rows = [(5000, 600, [1, 2]), (5900, 700, [1, 3]), (5100, 9000, [])]
    lines = [
        {"timestamp": at, "input_length": n, "output_length": 2, "hash_ids": ids}
        for at, n, ids in rows
    ]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    result, computed = run_job(
        mesh,
        tmp_path,
        "bench",
        "sweep",
        f"--trace={trace}",
        "--vocab-size=300",
        "--concurrency=1",
        code=1,
    )
    (point,) = result["benchmark"]["points"]
    assert (computed, point["failed"], result["status"]) == (8 + 600 + 700 - 512, 1, "failed")
    assert point["duration_s"] > 0.9
    assert "9000 tokens leave no room" in result["error"]


def test_an_evaluation_by_chat_fits_its_answers_into_the_context(mesh, tmp_path):
    row = {"context": "z" * 3950, "question": "?", "answer": "A"} | {
        f"choice_{x}": x for x in "ABCD"
    }
    (data := tmp_path / "data.json").write_text(json.dumps([row]))
    sampled = "--repeat=2", "--temperature=1", "--max-tokens=5000"
    result, _ = run_job(mesh, tmp_path, "eval", "longbench_v2", f"--data={data}", *sampled)
    first, second = result["evaluation"]["items"]
    assert first["text"] != second["text"]
    assert (
        "already holds a result"
        in run_cli(
            "eval", "longbench_v2", f"--data={data}", "--url", mesh.url, "--output", tmp_path
        ).stderr
    )
