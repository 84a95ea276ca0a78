"""Output that doesn't fit leaves one line and no half file. The kernel refuses the writes."""

import contextlib
import os
import resource
import subprocess
import sys
import tempfile

import pytest

from pdmesh.bench import results
from pdmesh.errors import ExitError, StartupError
from pdmesh.runtime.output import WriteError, write_whole
from tests.support.processes import PDMESH
from tests.support.shared import ROOT

RECIPE = ROOT / "recipes" / "smollm2-135m" / "bf16" / "disaggregated" / "converted-gsm8k.yaml"
SCORES = {"accuracy": 0.5, "cut_short": 0, "failed": 0, "items": []}


@contextlib.contextmanager
def files_limited_to(num_bytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (num_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def record(folder, error=None):
    """Escaping the name makes the report several times as large as result.json."""
    with results.recording(folder, "<" * 1000) as result:
        result["evaluation"] = {"settings": {"task": "gsm8k"}, **SCORES}
        if error:
            raise error


@pytest.fixture(autouse=True)
def spare_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # The limit would cut a .pyc file short.
    folder = tmp_path_factory.mktemp("spare")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.mark.parametrize(
    ("limit", "expected", "left"),
    [
        (0, "can't write in .*: File too large", []),
        (100, "result.json: File too large; only what was printed remains", []),
        (4000, "report.html: File too large; what was measured is in .*json$", ["result.json"]),
    ],
)
def test_results_that_do_not_fit_leave_no_half_file_and_allow_a_rerun(
    tmp_path, spare_folder, limit, expected, left
):
    with pytest.raises(WriteError, match=expected), files_limited_to(limit):
        record(tmp_path)
    assert (os.listdir(tmp_path), os.listdir(spare_folder)) == (left, [])
    if left:
        kept = results.read(tmp_path)
        assert (kept["status"], kept["evaluation"]["accuracy"]) == ("failed", 0.5)
    record(tmp_path)
    assert results.has_passed(tmp_path)
    assert "write_error" not in results.read(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["report.html", "result.json"]


def test_a_runs_own_error_is_not_hidden_by_a_failed_write(tmp_path):
    with pytest.raises(WriteError, match=r"^lost; then can't write"), files_limited_to(100):
        record(tmp_path, ExitError("lost"))


@pytest.mark.parametrize("kept_bytes", [0, 5, 200])
def test_a_rerun_replaces_a_half_written_result(tmp_path, kept_bytes):
    record(tmp_path)
    os.truncate(tmp_path / "result.json", kept_bytes)
    record(tmp_path)
    assert results.has_passed(tmp_path)


def test_a_rerun_replaces_a_run_that_measured_nothing(tmp_path):
    with pytest.raises(ExitError, match="no worker"), results.recording(tmp_path, "run"):
        raise ExitError("no worker")
    record(tmp_path)
    assert results.has_passed(tmp_path)


def test_a_rerun_never_replaces_a_failed_runs_figures_or_another_programs_file(tmp_path):
    with pytest.raises(ExitError, match="1 requests failed"):
        record(tmp_path, ExitError("1 requests failed"))
    file = tmp_path / "result.json"
    for content in (file.read_text(), '{"mine": 1}', "notes"):
        file.write_text(content)
        with pytest.raises(StartupError, match="already holds a result"):
            record(tmp_path)
        assert file.read_text() == content


def test_a_file_keeps_its_old_content_if_the_new_does_not_fit(tmp_path):
    (file := tmp_path / "both.html").write_text("old")
    with pytest.raises(WriteError, match="File too large"), files_limited_to(10):
        write_whole(file, "new" * 10)
    assert (os.listdir(tmp_path), file.read_text()) == (["both.html"], "old")


def test_a_link_or_a_pipe_is_written_through_and_not_replaced(tmp_path):
    (tmp_path / "link").symlink_to("target")
    write_whole(tmp_path / "link", "text")
    assert (tmp_path / "target").read_text() == "text"
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_whole(tmp_path / "pipe", "text")
        assert reader.read() == "text"


@pytest.mark.parametrize(
    "arguments",
    [
        ["render", "slurm"],
        pytest.param(["render", "kubernetes", "--set=container=a:1"], marks=pytest.mark.slow),
        pytest.param(["validate", "--json"], marks=pytest.mark.slow),
    ],
)
def test_redirected_output_that_does_not_fit_is_taken_back(tmp_path, arguments):
    (output := tmp_path / "output").write_text("earlier\n")
    with output.open("a") as stdout:
        done = subprocess.run(
            [*PDMESH, *arguments, RECIPE],
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONUNBUFFERED": "1"},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
        )
    errors = [line for line in done.stderr.splitlines() if " WARNING " not in line]
    assert errors == ["pdmesh: can't write standard output: File too large"]
    assert (done.returncode, output.read_text()) == (1, "earlier\n")
