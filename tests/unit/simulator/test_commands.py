"""`pdmesh simulate` and `pdmesh plan`, in this process, on costs in round numbers."""

import json

import pytest

from pdmesh.cli import sizing
from pdmesh.errors import ExitError, StartupError
from pdmesh.simulator.costs import write_costs
from pdmesh.simulator.verdict import verdict
from tests.support.round_costs import round_costs, step_s, write_recipe


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs a command on a recipe with these sections. Its results go to tmp_path / "out"."""
    monkeypatch.setattr(sizing, "configure_logs", lambda *_: None)  # pytest has the logs.
    write_costs(tmp_path / "costs.json", round_costs())

    def run(function, options=None, **sections):
        recipe = str(write_recipe(tmp_path, **sections))
        function(recipe, tmp_path / "costs.json", output=tmp_path / "out", **options or {})

    return run


def result(folder):
    return json.loads((folder / "result.json").read_text())


def test_simulate_writes_a_runs_result_marked_as_simulated(command, tmp_path, caplog):
    benchmark = {"input_len": 100, "output_len": 11, "concurrency": 1}
    command(sizing.simulate, benchmark=benchmark, gateway={"stream_interval": 2})
    found = result(tmp_path / "out")
    assert (found["status"], found["simulated"]) == ("passed", True)
    (point,) = found["benchmark"]["points"]
    prompt_s = step_s(100) / 2
    answer_s = 10 * step_s(1) / 2
    assert point["first_token_p50_ms"] == pytest.approx(1e3 * prompt_s)
    assert point["output_tokens_per_s"] == pytest.approx(11 / (prompt_s + answer_s))
    assert point["role_use"]["prefill"] == pytest.approx(prompt_s / (prompt_s + answer_s))
    assert {worker["kernels"] for worker in found["workers"]} == {"simulated"}
    assert found["settings"]["decode-0"]["num_threads"] == 1
    assert "leaves out gateway.stream_interval" in caplog.text
    page = (tmp_path / "out" / "report.html").read_text()
    assert "(simulated)" in page
    assert "leaves out gateway.stream_interval" in page


def test_simulate_replays_a_trace_and_fails_as_run_does_if_requests_are_refused(command, tmp_path):
    rows = [{"timestamp": ms, "input_length": 64, "output_length": 8} for ms in (0, 0, 0, 9000)]
    trace = tmp_path / "trace.jsonl"
    trace.write_text("\n".join(map(json.dumps, rows)))
    limits = {"gateway": {"max_queued_requests": 1}, "workers": {"max_running_requests": 1}}
    with pytest.raises(ExitError, match=r"1 requests failed.*max_queued_requests"):
        command(sizing.simulate, benchmark={"trace": str(trace)}, **limits)
    found = result(tmp_path / "out")
    assert found["status"] == "failed"
    assert 9 < found["benchmark"]["points"][0]["duration_s"] < 9.2


def test_plan_ranks_every_split_and_finds_the_one_that_a_tight_itl_needs(command, tmp_path, capfd):
    benchmark = {"input_len": 500, "output_len": 40, "rate": 3, "requests": 30, "gap_limit_ms": 40}
    benchmark["ttft_limit_ms"] = 1500
    command(sizing.plan, {"workers": 4}, benchmark=benchmark, gateway={"local_prefill": "never"})
    folders = sorted(path.name for path in (tmp_path / "out").iterdir() if path.is_dir())
    assert folders == ["01-4-aggregated", "02-1P3D", "03-2P2D", "04-3P1D"]
    printed = capfd.readouterr().out
    assert "1. 3P1D (simulated)" in printed
    assert "Disaggregation pays here: the best split, 3 prefill + 1 decode," in printed
    assert "prefill use" in (tmp_path / "out" / "report.html").read_text()
    with pytest.raises(StartupError, match="already holds a result"):
        command(sizing.plan, benchmark=benchmark)


@pytest.mark.slow
def test_simulate_ranks_a_recipes_variants_and_goes_on_past_one_that_fails(command, tmp_path):
    sections = {"benchmark": {"concurrency": 4}, "workers": {"max_running_requests": 1}}
    with pytest.raises(ExitError, match=r"1 of 2 variants failed: .*max_queued_requests=1$"):
        command(sizing.simulate, sweep={"gateway.max_queued_requests": [1, 8]}, **sections)
    folders = sorted(path for path in (tmp_path / "out").iterdir() if path.is_dir())
    assert [result(folder)["status"] for folder in folders] == ["failed", "passed"]


@pytest.mark.parametrize(
    ("function", "sections", "reason"),
    [
        (sizing.simulate, {}, "has no benchmark"),
        (sizing.plan, {}, "recipe has no benchmark"),
        (sizing.plan, {"prefill": 0, "benchmark": {"rate": 1}}, "can't be split; give --workers"),
        (sizing.plan, {"benchmark": {"input_len": 4090}}, "exceed the context of 4096 tokens"),
        (sizing.simulate, {"benchmark": {"trace": "missing.csv"}}, "missing.csv"),
    ],
)
def test_a_recipe_that_cant_be_used_leaves_no_folder(command, tmp_path, function, sections, reason):
    with pytest.raises(StartupError, match=reason):
        command(function, **sections)
    assert not (tmp_path / "out").exists()


def split_with(num_prefills, good_requests, status="passed"):
    """Returns what a verdict reads of a result, for 100 requests in 100 s."""
    settings = {"trace": None, "phase": "both", "input_len": 8, "output_len": 8, "length_ratio": 1}
    settings |= {"ttft_limit_ms": 1, "gap_limit_ms": 1}
    point = {"rate": 1, "requests": 100, "requests_per_s": 1, "good_requests": good_requests}
    point["goodput_per_s"] = good_requests / 100
    return {
        "name": f"{num_prefills} prefill",
        "status": status,
        "benchmark": {"settings": settings, "points": [point]},
        "workers": [{"role": "prefill"}] * num_prefills + [{"role": "decode"}] * (3 - num_prefills),
    }


@pytest.mark.parametrize(
    ("aggregated", "splits", "said"),
    [
        ((50,), [(40,), (80,)], "pays here: the best split, 2 prefill + 1 decode, has a goodput"),
        ((80,), [(40,), (50,)], "doesn't pay here: the best split, 2 prefill + 1 decode, has"),
        ((100,), [(97,), (50,)], "doesn't pay here: the best split, 1 prefill + 2 decode, has"),
        ((80,), [(84,), (50,)], "hardly pays here"),
        ((100,), [(100,), (100,)], "doesn't pay at this load"),
        ((0,), [(0,), (0,)], "can't serve this load"),
        ((90, "failed"), [(40,), (0,)], "pays here: aggregated workers failed requests"),
        ((40,), [(90, "failed"), (90, "failed")], "doesn't pay here: every split"),
        ((90, "failed"), [(90, "failed"), (90, "failed")], "can't serve this load"),
    ],
)
def test_the_verdict_says_whether_disaggregation_pays(aggregated, splits, said):
    others = [split_with(count, *figures) for count, figures in enumerate(splits, 1)]
    assert said in verdict(split_with(0, *aggregated), others)
