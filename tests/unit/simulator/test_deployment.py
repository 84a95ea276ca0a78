"""Which costs fit a recipe, and what is said of the settings that a simulation leaves out."""

import json

import pytest

from pdmesh.config.settings import ROLES
from pdmesh.errors import StartupError
from pdmesh.runtime.cores import Machine
from pdmesh.simulator import coverage
from pdmesh.simulator.costs import read_costs, write_costs
from tests.support.round_costs import deploy, round_costs


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("model=org/other", "model is org/other, and was HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("workers.dtype=bfloat16", "dtype is bfloat16, and was auto; run `pdmesh calibrate`"),
        ("decode.page_size=32", "don't fit decode-0: page_size is 32, and was 16"),
        ("workers.num_threads=2", "num_threads is 2, and was 1; .* or set workers.num_threads=1"),
        ("workers.transport=grpc", "transport is grpc, and was auto"),
        ("decode.speculative_algorithm=ngram", "decode.speculative_algorithm can't be simulated"),
        ("workers.cpus=0", "prefill-0 and decode-0 are pinned to the same CPUs"),
        ("workers.engine=vllm", "workers.engine can't be simulated"),
        ("decode.data_parallel_size=2", "raise the group's count instead"),
    ],
)
def test_a_recipe_that_the_costs_dont_cover_is_refused_with_the_reason(tmp_path, override, reason):
    with pytest.raises(StartupError, match=reason):
        deploy(tmp_path, override)


def test_a_lone_worker_gets_every_core_and_so_needs_other_costs(tmp_path):
    with pytest.raises(StartupError, match="num_threads is 2, and was 1"):
        deploy(tmp_path, prefill=0)


@pytest.mark.parametrize(
    ("missing", "reason"),
    [("contention", "with the machine to itself"), ("borrowing", "without core sharing")],
)
def test_costs_without_neighbours_fit_only_workers_without_them(tmp_path, missing, reason):
    costs = round_costs()
    worker = costs.workers[0].model_copy(update={missing: None})
    costs = costs.model_copy(update={"workers": (worker,)})
    with pytest.raises(StartupError, match=reason):
        deploy(tmp_path, costs=costs)
    assert not deploy(tmp_path, decode=2, costs=costs).is_one_machine


def test_workers_share_the_calibrated_machine_if_they_fit_on_it(tmp_path):
    costs = round_costs().model_copy(update={"machine": Machine(((0,), (1,), (2,)))})
    deployment = deploy(tmp_path, decode=2, costs=costs)
    lenders = {worker.id: worker.lender_id for worker in deployment.workers}
    assert lenders == {"prefill-0": "decode-0", "decode-0": "decode-1", "decode-1": "prefill-0"}
    larger = deploy(tmp_path, decode=3, costs=costs)
    assert (deployment.is_one_machine, larger.is_one_machine) == (True, False)
    assert "each is simulated on a machine of its own" in larger.caveats[0]
    assert {worker.lender_id for worker in larger.workers} == {None}


def test_what_is_left_out_or_extrapolated_is_named(tmp_path):
    simulated = "decode.max_running_requests=8", "gateway.port=9000", "gateway.stream_interval=1"
    assert deploy(tmp_path, *simulated).caveats == []
    overrides = "gateway.stream_interval=4", "prefill.chunked_prefill_size=1024", "environment.A=b"
    assert deploy(tmp_path, *overrides).caveats == [
        "the simulation leaves out gateway.stream_interval",
        "the simulation leaves out environment",
        "chunked_prefill_size allows steps of 1024 tokens, and the longest timed had 256",
    ]


def test_the_tables_of_settings_name_real_settings_and_each_only_once():
    names = [*coverage.MEASURED, *coverage.SIMULATED, *coverage.TIMELESS, *coverage.REFUSED]
    assert len(names) == len(set(names))
    assert set(names) <= {name for kind in ROLES.values() for name in kind.model_fields}


def test_costs_survive_their_file(tmp_path):
    write_costs(tmp_path / "costs.json", round_costs())
    assert read_costs(tmp_path / "costs.json") == round_costs()


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda costs: costs.update(version=2), "version 2, and this pdmesh reads version 1"),
        (lambda costs: costs.pop("machine"), "holds no costs"),
        (lambda costs: costs["machine"].update(cores=[]), "damaged at machine"),
        (lambda costs: costs.update(workers=[]), "damaged at workers"),
        (lambda costs: costs["requests"].update(handoff_s=-1), "damaged at requests.handoff_s"),
        (lambda costs: costs["workers"][0]["alone"].update(rows=[1]), "alone: rows must rise"),
        (lambda costs: costs["workers"][0]["alone"].update(rows_s=[0, 0]), "above zero"),
        (lambda costs: costs["workers"][0]["loaded"].update(geometries=[7]), "geometries.0"),
        (lambda costs: costs["workers"][0]["loaded"].update(geometries=[{}]), "geometries.0"),
    ],
)
def test_a_damaged_file_of_costs_is_refused_with_the_place(tmp_path, damage, reason):
    stored = json.loads(round_costs().model_dump_json())
    damage(stored)
    (tmp_path / "costs.json").write_text(json.dumps(stored))
    with pytest.raises(StartupError, match=reason):
        read_costs(tmp_path / "costs.json")


def test_a_file_that_is_missing_or_not_json_is_refused(tmp_path):
    with pytest.raises(StartupError, match="No such file"):
        read_costs(tmp_path / "costs.json")
    (tmp_path / "costs.json").write_bytes(b"\xff version: 1")
    with pytest.raises(StartupError, match="is not JSON"):
        read_costs(tmp_path / "costs.json")
