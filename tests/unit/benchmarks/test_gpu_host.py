"""The parts of the GPU bundle that need no installation. tests/install runs the whole of it."""

import json
import os
import platform
import sys
import sysconfig

import psutil
import pytest
import torch
import transformers
from gpu_host import bundle, figures, pack, plan, stages
from gpu_host.report import MEANINGLESS, Report
from gpu_host.served import Arrival, full_batch_rate
from gpu_host.stages import Stage, StageResult, StageRunner
from gpu_host.workload import INTERPRETED, ON_GPU, Batch

from tests.support.processes import eventually, has_ended


def run_stages(folder, time_limit_s, *planned):
    runner = StageRunner(folder, dict(os.environ), folder / "log.txt")
    return {result.name: result for result in runner.run_all(planned, time_limit_s)}


def shell(name, script, budget_s=1, needs=()):
    return Stage(name, ["sh", "-c", script], budget_s, needs)


def test_a_failed_stage_stops_only_the_stages_that_need_it(tmp_path):
    results = run_stages(
        tmp_path,
        60,
        shell("a", "echo FAILED one; echo noise; echo 1 failed; exit 1"),
        shell("b", "touch ran", needs=("a",)),
        shell("c", "kill -KILL $$"),
        shell("d", "echo fine"),
    )
    assert [each.status for each in results.values()] == ["failed", "not run", "failed", "ok"]
    assert results["a"].details == ["FAILED one", "1 failed"]
    assert results["c"].details == ["it died of SIGKILL"]
    assert not (tmp_path / "ran").exists()


def test_a_stage_that_hangs_ends_with_its_children_and_leaves_later_stages_their_budgets(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(stages, "INTERRUPT_GRACE_S", 0.1)
    hanging = shell("hangs", "trap '' INT; sleep 60 & echo $! > pid; wait")
    results = run_stages(tmp_path, 30.5, hanging, shell("next", "sleep 0.1", budget_s=30))
    assert [each.status for each in results.values()] == ["out of time", "ok"]
    pid = int((tmp_path / "pid").read_text())
    eventually(lambda: not psutil.pid_exists(pid) or has_ended(psutil.Process(pid)), timeout_s=10)


def test_the_budgets_and_an_interrupted_last_stage_fit_in_ten_minutes(tmp_path):
    budgets_s = sum(stage.budget_s for stage in plan.all_stages(tmp_path, interpret=False))
    assert budgets_s < plan.TIME_LIMIT_S < 600 - stages.INTERRUPT_GRACE_S


def test_naming_a_stage_brings_those_that_it_needs(tmp_path):
    planned = plan.all_stages(tmp_path, interpret=False)
    chosen = plan.choose(planned, ["moe-pdmesh"], plan.TIME_LIMIT_S)
    assert [stage.name for stage in chosen] == ["install", "moe-checkpoint", "moe-pdmesh"]
    assert plan.choose(planned, [], plan.TIME_LIMIT_S)[-1].name == "tests"
    with pytest.raises(ValueError, match="no stage moe; the stages are install, doctor"):
        plan.choose(planned, ["moe"], plan.TIME_LIMIT_S)


def test_a_host_that_lacks_a_package_or_whose_interpreter_cannot_run_is_refused(monkeypatch):
    monkeypatch.setattr(plan, "HOST_PACKAGES", ("torch",))
    monkeypatch.setattr(plan, "version", {"triton": "3.6.0", "numpy": "2.5.2"}.get)
    plan.check_host(interpret=False)
    with pytest.raises(ValueError, match=r"install 'numpy<2\.4'"):
        plan.check_host(interpret=True)
    monkeypatch.setattr(plan, "HOST_PACKAGES", ("torch", "absent"))
    with pytest.raises(ValueError, match="lacks absent, which the host must supply"):
        plan.check_host(interpret=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_GPU.models)
def test_the_counted_weights_are_those_of_transformers_model(name):
    shape = ON_GPU.models[name]
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**shape.config())
        model = transformers.AutoModelForCausalLM.from_config(config)
    matrices = [weight for weight in model.model.layers.parameters() if weight.dim() > 1]
    assert shape.layer_weights(num_rows=10**6) == sum(weight.numel() for weight in matrices)
    assert 8.0e9 < model.num_parameters() < 8.3e9


def test_a_tokens_cost_counts_only_its_own_experts_and_its_share_of_the_weights():
    dense, moe = ON_GPU.models.values()
    # Qwen3-8B has 6.95e9 weights in its layers, 0.62e9 in its head, and 144 KiB of KV a token.
    alone = dense.token_cost(Batch(1, 990, decode_steps=20))
    assert alone.num_bytes == pytest.approx(2 * 7.568e9 + 1000 * 147456, rel=1e-3)
    assert alone.flops == pytest.approx(2 * 7.568e9 + 1000 * 36 * 32 * 128 * 4, rel=1e-3)
    prompt = dense.token_cost(Batch(1, 2000))
    assert prompt.num_bytes == pytest.approx(2 * 7.568e9 / 2000 + 147456, rel=1e-3)
    assert prompt.flops == pytest.approx(2 * 6.946e9 + 1000 * 36 * 32 * 128 * 4, rel=1e-3)
    assert moe.layer_weights(1) == 12 * 2048 * (9216 + 128 + 8 * 3 * 768)


def test_the_decode_rate_counts_only_the_time_in_which_the_whole_batch_runs():
    early = [Arrival(time_s, 0, 1) for time_s in (0.0, 1.0, 2.0, 2.5, 3.0)]
    late = [Arrival(2.0, 1, 1), Arrival(3.0, 1, 2), Arrival(9.0, 1, 1)]
    assert full_batch_rate(sorted(early + late)) == 4.0
    with pytest.raises(SystemExit, match="ended before the whole batch had started"):
        full_batch_rate(early[:2] + late)


def test_a_report_gives_shares_of_the_measured_peaks_and_shows_what_is_missing():
    batch = ON_GPU.batches[1]
    found = {
        figures.BANDWIDTH: 3e12,
        figures.ARITHMETIC: 8e14,
        figures.rate_name("dense", batch.name, "pdmesh"): 100.0,
        figures.rate_name("dense", batch.name, "transformers"): 40.0,
    }
    results = [StageResult("card", "ok"), StageResult("moe-pdmesh", "out of time", 60, ["loading"])]
    report = Report("abc", ON_GPU, results, found)
    lines = [" ".join(line.split()) for line in report.to_text().splitlines()]
    assert "dense, decode, batch 1 100 40 2.50 50.7% 0.2%" in lines
    assert "moe, decode, batch 1 - - - - -" in lines
    assert lines[-1] == "NOT PASSED: moe-pdmesh"
    assert not report.has_passed
    assert MEANINGLESS not in lines
    assert json.loads(report.to_json())["rates"][1]["bandwidth_share"] == pytest.approx(0.507, 1e-3)
    assert MEANINGLESS in Report("abc", INTERPRETED, results, found).to_text()


def test_a_bundle_over_the_limit_is_refused_with_its_largest_file(tmp_path):
    for name, mib in [("small.whl", 20), ("large.whl", 41)]:
        with (tmp_path / name).open("wb") as file:
            file.truncate(mib << 20)
    assert pack.checked_size([tmp_path / "large.whl"]) == 41 << 20
    with pytest.raises(SystemExit, match=r"has 61.0 MiB, and may have 60; .*large.whl, at 41.0"):
        pack.checked_size(list(tmp_path.iterdir()))


@pytest.mark.parametrize(
    ("stored", "complaint"),
    [
        (None, "`make gpu-wheels` writes it"),
        ({"version": 2}, "has version 2, and 1 is expected"),
        ({"python": "2.7"}, f"for Python 2.7 .* GPU_PYTHON=3.{sys.version_info.minor} "),
    ],
)
def test_wheels_that_are_missing_or_for_another_host_are_refused(tmp_path, stored, complaint):
    if stored:
        right = {
            "version": 1,
            "python": sysconfig.get_python_version(),
            "machine": platform.machine(),
        }
        (tmp_path / bundle.WHEELS).mkdir()
        (tmp_path / bundle.MANIFEST).write_text(json.dumps(right | stored))
    with pytest.raises(ValueError, match=complaint):
        bundle.read_manifest(tmp_path)
