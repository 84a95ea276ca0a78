"""Whole runs, on tiny models with their jobs scaled down."""

import json
import signal

import psutil
import pytest
import torch
import transformers

from tests.support import tiny
from tests.support.processes import PDMESH, Process, Up, eventually, has_ended, run_cli
from tests.support.shared import ROOT, shared_data

LAPTOP = ROOT / "recipes" / "smollm2-135m" / "bf16"
SUMS = [{"question": f"What is {n} + {n}?", "answer": f"#### {2 * n}"} for n in range(11)]


def run(recipe, model, folder, *overrides, options=()):
    arguments = [recipe, "--model", model, "--output", folder, *options]
    with Process([*PDMESH, "run", *arguments, *(f"--set={each}" for each in overrides)]) as process:
        assert process.popen.wait(400) == 0
        assert "<html" in (folder / "report.html").read_text()
        return process.output


def result(folder):
    return json.loads((folder / "result.json").read_text())


def assert_records_what_ran(settings, logs):
    """The processes' own logs are the witness."""
    bootstrap, gateway, decode = (settings[name] for name in ("bootstrap", "gateway", "decode-0"))
    address = f"127.0.0.1:{bootstrap['port']}"
    assert address in (logs / "bootstrap.log").read_text()
    assert gateway["bootstrap"] == decode["bootstrap"] == address
    for port in ("port", "grpc_port"):
        assert f"127.0.0.1:{gateway[port]}" in (logs / "gateway.log").read_text()
    logged = (logs / "decode-0.log").read_text()
    assert f"127.0.0.1:{decode['port']}: kernels {decode['attention_backend']}" in logged
    assert f"transport {decode['transport']}\n" in logged
    assert f"kv pool {decode['max_total_tokens']} tokens" in logged
    names = ("dtype", "kv_cache_dtype", "context_length", "chunked_prefill_size", "model_impl")
    assert [decode[name] for name in names] == ["float32", "float32", 4096, 256, "native"]
    assert decode["max_queued_requests"] == 77


@pytest.fixture(scope="module")
def sums(tmp_path_factory):
    file = tmp_path_factory.mktemp("data") / "sums.jsonl"
    file.write_text("\n".join(map(json.dumps, SUMS)))
    return file


def test_the_laptop_benchmark_records_each_variant_and_a_profile(model, tmp_path):
    profile = "profiling.decode.start_step=2", "profiling.decode.stop_step=5"
    small = (
        "benchmark.output_len=8",
        "gateway.admin_api_key=hunter2",
        "environment.HF_TOKEN=hunter2",
        "decode.environment.PDMESH_MAX_QUEUED_REQUESTS=77",
    )
    output = run(LAPTOP / "disaggregated" / "1p1d.yaml", model, tmp_path, *profile, *small)
    never, auto = sorted(path for path in tmp_path.iterdir() if path.is_dir())
    for folder, mode in ((never, "never"), (auto, "auto")):
        found = result(folder)
        assert (found["version"], found["status"]) == (1, "passed")
        assert found["settings"]["gateway"]["local_prefill"] == mode
        points = found["benchmark"]["points"]
        assert [(p["concurrency"], p["requests"], p["failed"]) for p in points] == [
            (1, 2, 0),
            (4, 8, 0),
            (8, 16, 0),
        ]
        assert points[2]["output_tokens_per_s"] * points[2]["duration_s"] == pytest.approx(16 * 8)
        assert "ready on" in (folder / "logs" / "decode-0.log").read_text()
        assert "hunter2" not in json.dumps(found)
        assert_records_what_ran(found["settings"], folder / "logs")
        assert not any(psutil.pid_exists(worker["pid"]) for worker in found["workers"])
    assert result(never)["workers"][0]["prompt_tokens_computed"] == 26 * 256 + 3 * 8
    (profile,) = (never / "profiles").iterdir()
    names = {event["name"] for event in json.loads(profile.read_text())["traceEvents"]}
    assert {name for name in names if name.startswith("step ")} == {"step 2", "step 3", "step 4"}
    page = (tmp_path / "report.html").read_text()
    assert "data:image/svg+xml" in page
    runs = [result(never), result(auto)]
    assert len({each["benchmark"]["settings"]["seed"] for each in runs} - {None}) == 1
    best = max(runs, key=lambda each: max(p["goodput_per_s"] for p in each["benchmark"]["points"]))
    assert all(f"The best is {best['name']}," in text for text in (output, page))


@pytest.mark.slow
def test_a_sweep_of_the_prefill_count_ranks_the_aggregated_mesh_too(model, tmp_path):
    recipe = {
        "version": 1,
        "decode": {"count": 1},
        "gateway": {"api_key": "hunter2"},
        "benchmark": {"input_len": 64, "output_len": 8, "concurrency": 2},
        "sweep": {"prefill.count": [0, 1]},
    }
    (file := tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    output = run(file, model, tmp_path / "results")
    assert "recipe prefill.count=0  [1 aggregated]" in output
    assert "recipe prefill.count=1  [1 prefill + 1 decode]" in output
    aggregated, disaggregated = map(result, sorted((tmp_path / "results").glob("0*")))
    assert aggregated["workers"][0]["prompt_tokens_computed"] >= 6 * 64
    assert disaggregated["workers"][1]["prompt_tokens_computed"] == 0
    assert aggregated["benchmark"]["points"][0]["role_use"].keys() == {"decode"}
    assert disaggregated["benchmark"]["points"][0]["role_use"].keys() == {"prefill", "decode"}


def test_the_laptop_evaluations_agree_item_by_item(model, sums, tmp_path):
    small = f"evaluation.data={sums}", "evaluation.max_tokens=12"
    run(LAPTOP / "aggregated" / "gsm8k.yaml", model, tmp_path / "a", *small)
    run(LAPTOP / "disaggregated" / "converted-gsm8k.yaml", model, tmp_path / "b", *small)
    assert "converted" in result(tmp_path / "b")["workers"][1]["pairings"][0]["terms"]
    same = run_cli("compare", tmp_path / "a", tmp_path / "b")
    assert (same.returncode, "0 of 6 replies differ" in same.stdout) == (0, True)

    other = result(tmp_path / "b")
    other["evaluation"]["items"][4]["text"] = "<script>"
    (tmp_path / "other.json").write_text(json.dumps(other))
    differing = run_cli(
        "compare", tmp_path / "a", tmp_path / "other.json", "--html", tmp_path / "both.html"
    )
    assert (differing.returncode, "  item 4:" in differing.stdout) == (1, True)
    assert "&lt;script&gt;" in (tmp_path / "both.html").read_text()


def test_a_worker_that_cannot_start_fails_the_run_and_says_why(model, tmp_path):
    options = "--model", model, "--output", tmp_path, "--set=decode.context_length=9999"
    failed = run_cli(
        "run",
        LAPTOP / "disaggregated" / "1p1d.yaml",
        *options,
        "--variant=gateway.local_prefill=never",
    )
    assert (failed.returncode, "the model's limit is 4096" in failed.stderr) == (1, True)
    assert result(tmp_path)["status"] == "failed"
    assert result(tmp_path)["settings"]["decode-0"]["bootstrap"] is None


@pytest.mark.slow
def test_a_trace_that_exceeds_the_context_stops_the_run_before_its_launch(model, tmp_path):
    rows = "2023-11-16 18:15:46.6805900,5000,4\n2023-11-16 18:15:46.9951690,30,4\n"
    (trace := tmp_path / "trace.csv").write_text(f"TIMESTAMP,ContextTokens,GeneratedTokens\n{rows}")
    recipe = {"version": 1, "aggregated": {"count": 1}, "benchmark": {"trace": str(trace)}}
    (file := tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    folder = tmp_path / "results"
    refused = run_cli("run", file, "--model", model, "--output", folder)
    assert (refused.returncode, folder.exists()) == (2, False)
    assert "1 of 2 rows" in refused.stderr
    assert "benchmark.long_rows" in refused.stderr

    run(file, model, folder, "benchmark.long_rows=clip")
    benchmark = result(folder)["benchmark"]
    assert (benchmark["trace"]["long_rows"], benchmark["points"][0]["requests"]) == (1, 2)


@pytest.mark.slow
@pytest.mark.parametrize("disruption", ["kill a worker", "interrupt"])
def test_a_run_that_is_cut_short_fails_and_leaves_nothing_running(model, tmp_path, disruption):
    options = (
        "--model",
        model,
        "--output",
        tmp_path,
        "--set=sweep=",
        "--set=benchmark.requests=9999",
    )
    with Process([*PDMESH, "run", LAPTOP / "disaggregated" / "1p1d.yaml", *options]) as process:
        process.expect("is ready at")
        children = psutil.Process(process.popen.pid).children(recursive=True)
        if disruption == "interrupt":
            process.send(signal.SIGINT)
        else:
            next(child for child in children if "pdmesh.services.prefill" in child.cmdline()).kill()
        assert process.wait() == (130 if disruption == "interrupt" else 1)
    assert result(tmp_path)["status"] == "failed"
    eventually(lambda: all(map(has_ended, children)), timeout_s=5)


@pytest.mark.slow
def test_up_serves_a_disaggregated_recipe_without_its_prefill_workers(model, reference):
    recipe = LAPTOP / "disaggregated" / "converted-gsm8k.yaml"
    with Up(model, recipe, "--prefill=0", gateway__local_prefill="fallback") as mesh:
        prompt = tiny.prompt_of(40)
        assert mesh.tokens(prompt, 4) == reference.greedy(prompt, 4)
        assert list(mesh.workers()) == ["decode-0"]


def test_up_serves_a_recipe_with_its_model_overrides(model, reference, tmp_path):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    overrides = json.dumps({"rope_scaling": scaling, "max_position_embeddings": 16384})
    recipe = {"version": 1, "aggregated": {"json-model-override-args": overrides}}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    rope = reference.model.config.rope_parameters | scaling
    stretched = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, rope_parameters=rope, max_position_embeddings=16384
    )
    prompt = tiny.prompt_of(200)
    expected = stretched.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[
        0, 200:
    ].tolist()
    with Up(model, tmp_path / "recipe.yaml", gateway__local_prefill="fallback") as mesh:
        assert mesh.tokens(prompt, 8) == expected != reference.greedy(prompt, 8)
        assert mesh.workers()["aggregated-0"]["context_length"] == 16384


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "name",
    ["stp_prefix_off/1p1d-dep4tp4-staging-gsm8k-bench.yaml", "mtp_radix_off/1p1d-tp4-mtp.yaml"],
)
def test_a_public_recipe_runs_on_a_tiny_qwen(checkpoint, sums, tmp_path, name):
    recipe = shared_data("recipes") / "qwen3.5" / "fp8" / "disagg" / "mooncake" / name
    small = [f"evaluation.data={sums}", "evaluation.shots=2", "evaluation.max_tokens=8"]
    if "mtp" in name:
        small = ["benchmark.input_len=64", "benchmark.output_len=24", "benchmark.concurrency=1x4"]
    run(recipe, checkpoint("qwen3_5_moe", True), tmp_path, *small)
    prefill, decode = result(tmp_path)["workers"]
    assert (decode["ranks_per_replica"], decode["kv_cache_dtype"]) == (4, "fp8_e4m3")
    assert decode["kv_bytes_received"] > decode["prompt_tokens_computed"] == 0
    recorded = result(tmp_path)["settings"]["decode-0"]
    assert (recorded["mamba_ssm_dtype"], recorded["max_mamba_cache_size"] > 0) == ("bfloat16", True)
    if "mtp" in name:
        assert decode["guesses_accepted"] > 0
    else:
        assert (prefill["num_replicas"], decode["pairings"][0]["terms"]) == (4, "converted, staged")
