"""The last commit, installed into a new environment and run from outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.processes import Up

pytestmark = pytest.mark.timeout(1200)

ROOT = Path(__file__).parents[2]


def run(*command, env=None):
    subprocess.run(list(map(str, command)), check=True, env=os.environ | (env or {}))


@pytest.mark.parametrize("source", ["wheel", "git", "git-without-a-compiler"])
def test_an_installed_copy_serves(model, reference, tmp_path, source):
    target = f"git+file://{ROOT}"
    if source == "wheel":
        # Built by way of the source archive, so that a file missing from either shows.
        run("git", "clone", "--quiet", ROOT, tmp_path / "clone")
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", tmp_path / "clone")
        (target,) = (tmp_path / "dist").glob("*.whl")
    compiles = source != "git-without-a-compiler"
    programs = tmp_path / "venv/bin"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    install = [programs / "pip", "install", "--quiet", "-c", ROOT / "constraints.txt", target]
    run(*install, env={} if compiles else {"CC": "no-compiler", "CXX": "no-compiler"})

    with Up(model, program=[programs / "pdmesh"], cwd=programs) as mesh:
        prompt = tiny.prompt_of(40)
        assert mesh.tokens(prompt, 10) == reference.greedy(prompt, 10)
        decode = mesh.workers()["decode-0"]
        assert decode["pairings"][0]["transport"] == "grpc"
        assert decode["kernels"].startswith("native" if compiles else "torch")
        assert ("install a C++ compiler" in mesh.output) is not compiles
