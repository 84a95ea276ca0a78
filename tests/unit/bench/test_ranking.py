"""Runs are ranked by goodput, against runs of the same workload."""

import pytest

from pdmesh.bench import ranking
from pdmesh.bench.role_use import MeshSnapshot, role_use
from tests.support.results import result


def test_runs_are_ranked_by_the_goodput_of_their_best_points_and_not_by_throughput():
    overloaded = {"per_s": 9, "num_late": 9, "concurrency": 8}
    runs = [
        result("fast", overloaded | {"num_late": 8, "decode": 1.0}, split=(0, 2)),
        result(
            "steady",
            {"per_s": 2.7, "concurrency": 2, "prefill": 0.62, "decode": 0.91},
            overloaded,
            split=(1, 1),
        ),
    ]
    (found,) = ranking.rank(runs)
    assert found.table() == {
        "run": ["1. steady", "2. fast"],
        "workers": ["1 prefill + 1 decode", "2 aggregated"],
        "concurrency": ["2", "8"],
        "goodput, /s": ["2.7", "1.8"],
        "in time": ["100%", "20%"],
        "tokens out, /s": ["173", "576"],
        "TTFT p99, ms": ["200", "9,000"],
        "ITL max, ms": ["20", "20"],
        "prefill use": ["62%", "-"],
        "decode use": ["91%", "100%"],
    }
    assert found.verdict() == ["The best is steady, with a goodput of 2.7/s, 50% above the next."]


def test_a_larger_mesh_that_wins_is_also_compared_per_rank():
    small = result("small", {"per_s": 3}, split=(0, 1))
    large = result("large", {"per_s": 4}, split=(1, 1))
    large["workers"][1] |= {"num_replicas": 2, "ranks_per_replica": 2}
    large["workers"].append({"role": "decode", "model": "another"})
    large["workers"].append({"role": "decode", "model": "m", "unused_reason": "other weights"})
    (found,) = ranking.rank([small, large])
    assert found.table()["per rank"] == ["0.8", "3"]
    assert found.verdict()[1] == "It has more ranks than small, which is the best per rank."


@pytest.mark.parametrize(
    "other",
    [
        {"input_len": 1024},
        {"output_len": 8},
        {"length_ratio": 0.5},
        {"phase": "prefill"},
        {"phase": "decode"},
        {"ttft_limit_ms": 500},
        {"gap_limit_ms": 500},
        {"trace": "chat.csv"},
    ],
    ids=str,
)
def test_a_run_of_another_workload_is_not_ranked_with_the_rest(other):
    runs = [
        result("a", {"per_s": 1}),
        result("easy", {"per_s": 9}, benchmark=other),
        result("b", {"per_s": 2}, benchmark={"concurrency": 4, "seed": 1}),
    ]
    (found,) = ranking.rank(runs)
    assert [entry.name for entry in found.entries] == ["b", "a"]
    assert ranking.as_text(runs).startswith("These runs have different workloads")


def test_a_failed_run_is_never_the_best():
    crashed = {"version": 1, "name": "crashed", "status": "failed"}
    runs = [result("lossy", {"per_s": 9}, status="failed"), result("ok", {"per_s": 1}), crashed]
    assert ranking.rank(runs)[0].verdict() == [
        "The best is ok, with a goodput of 1/s.",
        "These failed, and have no place: lossy; crashed.",
    ]
    assert ranking.as_text([runs[0], crashed]) == ranking.as_text([runs[1]]) == ""


def test_without_any_goodput_the_order_is_that_of_throughput():
    runs = [result(f"at {per_s}", {"per_s": per_s, "num_late": 10}) for per_s in (1, 3, 2)]
    (found,) = ranking.rank(runs)
    assert [entry.name for entry in found.entries] == ["at 3", "at 2", "at 1"]
    assert found.verdict()[0].startswith("No request met the limits")


@pytest.mark.parametrize(
    ("load", "is_too_light"),
    [({"rate": 2}, True), ({"rate": 2, "num_late": 1}, False), ({"concurrency": 2}, False)],
)
def test_a_rate_that_every_run_keeps_up_with_is_said_to_decide_nothing(load, is_too_light):
    runs = [result("a", {"per_s": 2.0} | load), result("b", {"per_s": 1.99} | load)]
    assert ("a higher load would tell them apart" in ranking.as_text(runs)) == is_too_light


def test_no_higher_load_is_asked_for_when_one_was_tried_and_missed_the_limits():
    points = {"per_s": 2.0, "rate": 2}, {"per_s": 3.0, "rate": 4, "num_late": 9}
    assert "a higher load" not in ranking.as_text([result("a", *points), result("b", *points)])


def test_the_terminal_table_fits_80_columns_and_marks_a_simulated_run():
    busy = {"per_s": 12.5, "rate": 16, "prefill": 0.5, "decode": 1.0}
    runs = [
        result("a long recipe's name prefill.count=1", busy, split=(1, 1), simulated=True),
        result("measured", busy | {"num_late": 5}, split=(1, 1)),
    ]
    _, *table, verdict = ranking.as_text(runs).splitlines()
    assert max(map(len, table)) <= 80
    assert table[2] == "1. a long recipe's name prefill.count=1 (simulated)  [1 prefill + 1 decode]"
    assert table[3].split()[-2:] == ["50%", "100%"]
    assert table[4].startswith("2. measured  [")
    assert "prefill.count=1 (simulated), with a goodput of 12.5/s" in verdict


def worker(name, busy_s, **fields):
    identity = {"id": name, "incarnation": "1", "role": name.partition("-")[0], "model": "m"}
    return identity | {"state": "ready", "busy_s": busy_s} | fields


def test_a_roles_use_is_the_mean_increase_of_its_workers_over_the_wall_time():
    before = [worker("prefill-0", 5), worker("prefill-1", 0), worker("decode-0", 100)]
    after = [worker("prefill-0", 7), worker("prefill-1", 1), worker("decode-0", 104.5)]
    use = role_use(MeshSnapshot(10, before), MeshSnapshot(14, after), "m")
    assert use == {"prefill": 0.375, "decode": 1.0}


@pytest.mark.parametrize(
    "change",
    [
        {"incarnation": "2"},
        {"role": "decode"},
        {"state": "unreachable"},
        {"busy_s": None},
        {"busy_s": 0.0, "prompt_tokens_computed": 100},
        {"model": "another"},
        {"unused_reason": "it has other weights"},
    ],
    ids=str,
)
def test_a_worker_whose_increase_is_unknown_does_not_count_towards_use(change):
    before = [worker("prefill-0", 5), worker("decode-0", 0)]
    after = [worker("prefill-0", 6) | change, worker("decode-0", 2)]
    assert role_use(MeshSnapshot(0, before), MeshSnapshot(4, after), "m") == {"decode": 0.5}
