"""The benchmarks are too slow for tests, so these check only what needs no server."""

import importlib
from contextlib import contextmanager

import against_release
import pytest
from against_release import OTHER, THIS
from results import ROOT

SCRIPTS = sorted(path.stem for path in (ROOT / "benchmarks").glob("*.py"))
SCRIPTS.remove("openvino_engine")  # It runs in OpenVINO's environment.


@pytest.mark.parametrize("script", SCRIPTS)
def test_benchmark_can_be_imported(script):
    importlib.import_module(script)


def test_comparison_of_checkouts_alternates_turns_and_divides_this_by_the_other():
    turns = []

    @contextmanager
    def benchmark(checkout):
        def turn():
            turns.append(checkout)
            return {"speed": {"new": 3.0, "old": 2.0}[checkout]}

        yield turn

    comparison = against_release.compare([benchmark], {THIS: "new", OTHER: "old"}, rounds=2)
    assert turns == ["new", "old", "old", "new", "old", "new", "new", "old"]
    assert comparison.figure("speed", comparison.header[-1]).value == pytest.approx(1.5)


def test_comparison_of_checkouts_names_an_interpreter_that_does_not_exist(tmp_path):
    with pytest.raises(SystemExit, match="must be an interpreter that can import pdmesh"):
        against_release.find_checkout(str(tmp_path / "python"))
