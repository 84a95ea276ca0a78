"""`pdmesh run` with its results on a small file system that really fills."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.processes import PDMESH, Process, eventually, run_cli

DISK_BYTES = 2 << 20
RECIPE = {
    "version": 1,
    "aggregated": {"count": 1},
    "benchmark": {"input_len": 16, "output_len": 4, "requests": 2},
}

pytestmark = pytest.mark.slow


class SmallDisk:
    """A tmpfs that only the commands started through `command` can see."""

    def __init__(self, holder, folder):
        self.folder = folder
        self.outside = Path(f"/proc/{holder.popen.pid}/root{folder}")
        self._enter = ["nsenter", f"--target={holder.popen.pid}", "--user", "--mount"]

    def command(self, *arguments):
        return [*self._enter, "--preserve-credentials", *PDMESH, *map(str, arguments)]

    def fill(self):
        with pytest.raises(OSError, match="No space left"):
            (self.outside / "filler").write_bytes(bytes(DISK_BYTES))

    def free(self):
        (self.outside / "filler").unlink()


@pytest.fixture
def disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    script = f'mount -t tmpfs -o size={DISK_BYTES} none "$0" && echo mounted && exec sleep "$1"'
    mount = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder]
    if not shutil.which("nsenter") or subprocess.run([*mount, "0"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    with Process([*mount, "600"]) as holder:
        holder.expect("mounted")
        yield SmallDisk(holder, folder)


@pytest.mark.timeout(400)
def test_a_disk_that_fills_costs_no_figures_and_a_rerun_finishes_the_run(model, disk, tmp_path):
    recipe = RECIPE | {"sweep": {"benchmark.concurrency": [1, 2]}}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    run = disk.command("run", tmp_path / "recipe.yaml", "--model", model, "--output", disk.folder)
    with Process(run, env={"TMPDIR": str(tmp_path)}) as process:
        eventually(lambda: list(disk.outside.glob("02-*/logs")), "the second variant's launch")
        disk.fill()
        assert process.wait() == 1
        output = process.output
    (spare,) = tmp_path.glob("pdmesh-result-*.json")
    assert "Traceback" not in output
    assert output.endswith(f"No space left on device; what was measured is in {spare}\n")
    assert "concurrency 2; requests 2; failed 0" in run_cli("compare", spare).stdout
    (second,) = disk.outside.glob("02-*")
    assert [path.name for path in second.iterdir()] == ["logs"]

    refused = subprocess.run(run, capture_output=True, text=True)
    assert (refused.returncode, "is ready at" in refused.stderr) == (1, False)
    assert refused.stderr.endswith("No space left on device; see --output\n")

    disk.free()
    with Process(run) as process:
        assert process.wait() == 0
        assert "concurrency=1: keeping the earlier run's result" in process.output
    assert json.loads((second / "result.json").read_text())["status"] == "passed"
    assert (disk.outside / "report.html").read_text().count(": passed") == 2


def test_a_profile_that_does_not_fit_is_removed_and_fails_the_run(model, disk, tmp_path):
    recipe = RECIPE | {"profiling": {"aggregated": {"start_step": 0, "stop_step": 4}}}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    (disk.outside / "filler").write_bytes(bytes(DISK_BYTES - 200_000))
    run = disk.command("run", tmp_path / "recipe.yaml", "--model", model, "--output", disk.folder)
    with Process(run) as process:
        assert process.wait() == 1
        assert process.output.endswith("rank-0.json whole; is its disk full?\n")
    assert list((disk.outside / "profiles").iterdir()) == []
    result = json.loads((disk.outside / "result.json").read_text())
    assert (result["status"], result["benchmark"]["points"][0]["requests"]) == ("failed", 2)
