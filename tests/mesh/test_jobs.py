"""`pdmesh bench sweep` and `pdmesh eval` against a running mesh."""

import json
import re
import subprocess

import pytest

from pdmesh.bench.results import Jobs
from pdmesh.client.gateway import GatewayClient
from pdmesh.errors import ExitError
from pdmesh.recipes.sections import Benchmark
from tests.support.processes import PDMESH, run_cli
from tests.support.shared import shared_data


def run_job(mesh, folder, *arguments):
    before = mesh.workers()["prefill-0"]["prompt_tokens_computed"]
    done = run_cli(*arguments, "--url", mesh.url, "--output", folder)
    assert done.returncode == 0, done.stderr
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
    use = point["role_use"]
    assert 0 < use[phase] <= 1
    assert (use["decode"] == 0) == (phase == "prefill")


def test_a_replayed_trace_keeps_its_times_and_prefixes_and_skips_long_rows_if_told(mesh, tmp_path):
    rows = [(5000, 600, [1, 2]), (5900, 700, [1, 3]), (5100, 9000, [])]
    lines = [
        {"timestamp": at, "input_length": n, "output_length": 2, "hash_ids": ids}
        for at, n, ids in rows
    ]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    sweep = "bench", "sweep", f"--trace={trace}", "--vocab-size=300", "--concurrency=1"
    folder = tmp_path / "results"
    refused = run_cli(*sweep, "--url", mesh.url, "--output", folder)
    assert (refused.returncode, folder.exists()) == (2, False)
    assert re.search("1 of 3 rows .* context of 4096 .* --long-rows", refused.stderr)

    result, computed = run_job(mesh, folder, *sweep, "--long-rows=skip")
    (point,) = result["benchmark"]["points"]
    assert (computed, point["requests"]) == (8 + 600 + 700 - 512, 2)
    assert point["duration_s"] > 0.9
    assert result["benchmark"]["trace"]["long_rows"] == 1
    assert "1 longer than the context of 4096 tokens" in (folder / "report.html").read_text()


async def test_a_failed_request_fails_the_run_and_is_counted(mesh):
    jobs = Jobs(Benchmark(input_len=9000, requests=1, vocab_size=300), None)
    result = {}
    async with GatewayClient(mesh.url) as gateway:
        with pytest.raises(ExitError, match=r"1 requests failed.*9000 tokens"):
            await jobs.run(gateway, await gateway.find_model(), result)
    assert result["benchmark"]["points"][0]["failed"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("long_rows", ["scale", "clip", "skip"])
@pytest.mark.parametrize(
    "name", ["azure-2023/code_first2000.csv", "mooncake/conversation_first2000.jsonl"]
)
def test_a_slice_of_a_public_trace_is_replayed(mesh, tmp_path, name, long_rows):
    trace = f"--trace={shared_data('traces') / name}", "--requests=8", f"--long-rows={long_rows}"
    result, _ = run_job(mesh, tmp_path, "bench", "sweep", *trace, "--vocab-size=300")
    (point,) = result["benchmark"]["points"]
    num_long = result["benchmark"]["trace"]["long_rows"]
    assert num_long > 0
    assert (point["requests"], point["failed"]) == (8 - num_long if long_rows == "skip" else 8, 0)


@pytest.mark.slow
def test_figures_that_standard_output_cannot_take_go_into_the_error(mesh):
    load = "--requests=2", "--input-len=8", "--output-len=2", "--vocab-size=300"
    with open("/dev/full", "w") as full:
        command = [*PDMESH, "bench", "serve", "--json", "--url", mesh.url, *load]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "No space left on device" in line) == (1, True)
    assert json.loads(line.partition("the figures were:")[2])["requests"] == 2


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
