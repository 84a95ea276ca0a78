"""The two versions of pdmesh under test, and the evidence of which one a process runs."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support.processes import PATIENCE_S

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
RELEASE_FOLDER = (ROOT / ".tools" / "release").resolve()


@dataclass(frozen=True)
class Version:
    name: str
    python: Path
    source: Path
    attention_backend: str

    @property
    def program(self):
        # Without -P, the checkout in the working directory would shadow the released package.
        return [self.python, "-P", "-m", "pdmesh"]

    def run_cli(self, *arguments, env=None):
        return _run([*self.program, *arguments], env)

    def run_program(self, name, *arguments):
        """Runs a file of programs/ on this version, and returns the JSON that it prints."""
        process = _run([self.python, "-P", HERE / "programs" / name, *arguments])
        assert process.returncode == 0, process.stderr
        package_file, output = process.stdout.split("\n", 1)
        assert version_of(package_file) is self
        return json.loads(output)


RELEASED = Version(
    "released", RELEASE_FOLDER / "venv/bin/python", RELEASE_FOLDER / "source", "torch"
)
CURRENT = Version("current", Path(sys.executable), ROOT, "auto")


def _run(command, env=None):
    return subprocess.run(
        list(map(str, command)),
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )


def version_of(module_file):
    path = Path(module_file).resolve()
    assert path.is_relative_to(ROOT), f"{path} is neither the checkout's nor the release's"
    return RELEASED if path.is_relative_to(RELEASE_FOLDER) else CURRENT


class Probe:
    """Reads what probe/sitecustomize.py records of the processes that were started with `env`."""

    def __init__(self, folder):
        self._folder = folder
        self.env = {"PYTHONPATH": str(HERE / "probe"), "COMPAT_PROBE_FOLDER": str(folder)}

    def assert_runs(self, pid, version):
        files = (self._folder / f"{pid}.modules").read_text().splitlines()
        assert {version_of(file) for file in files} == {version}

    def assert_whole_mesh_runs(self, version):
        pids = [record.stem for record in self._folder.glob("*.modules")]
        assert len(pids) >= len(["bootstrap", "gateway", "prefill", "decode"])
        for pid in pids:
            self.assert_runs(pid, version)

    def shared_stream_tokens(self, pid):
        record = self._folder / f"{pid}.followed"
        return list(map(int, record.read_text().split())) if record.exists() else []
