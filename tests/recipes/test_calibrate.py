"""`pdmesh calibrate` on tiny models, with real processes, and a simulation from its costs."""

import json

import pytest

from pdmesh.runtime.cores import this_machine
from pdmesh.simulator.costs import read_costs
from tests.support.processes import PDMESH, Process, run_cli
from tests.support.round_costs import write_recipe


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "workers"),
    [
        (None, {}),
        (None, {"tensor_parallel_size": 2, "context_length": 40}),
        ("qwen3_5", {"max_running_requests": 3, "attention_backend": "torch"}),
        ("mimo", {"chunked_prefill_size": 32}),
    ],
)
def test_calibrated_costs_simulate_their_recipe(model, checkpoint, tmp_path, family, workers):
    recipe = write_recipe(
        tmp_path,
        model=str(checkpoint(family) if family else model),
        workers={"page_size": 16, **workers},
        gateway={"api_key": "secret"},
        benchmark={"input_len": 30, "output_len": 8, "concurrency": [1, 4]},
    )
    file = tmp_path / "costs.json"
    with Process([*PDMESH, "calibrate", recipe, "--output", file, "--seconds", "0"]) as process:
        assert process.popen.wait(170) == 0
    costs = read_costs(file)
    (worker,) = costs.workers
    assert costs.requests.read.at(1 << 20) > 0
    assert costs.requests.latency.fixed_s > 0
    assert "secret" not in file.read_text()
    if not workers and this_machine().num_threads > 1:
        assert worker.borrowing
        assert worker.contention.num_neighbours == 1

    done = run_cli("simulate", recipe, "--costs", file, "--output", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    points = json.loads((tmp_path / "out" / "result.json").read_text())["benchmark"]["points"]
    assert [(point["requests"], point["failed"]) for point in points] == [(3, 0), (12, 0)]


def test_calibrate_refuses_an_output_that_it_cant_write_before_it_measures(model, tmp_path):
    done = run_cli("calibrate", write_recipe(tmp_path, model=str(model)), "--output", tmp_path)
    assert done.returncode == 2
    assert "is a folder, and --output must name a file" in done.stderr
