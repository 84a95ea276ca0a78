"""Installs the last commit into new environments, and serves from them."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import architectures, tiny
from tests.support.needs import need
from tests.support.processes import Up

pytestmark = pytest.mark.timeout(1200)

ROOT = Path(__file__).parents[2]


def run(*command, env=None):
    subprocess.run(list(map(str, command)), check=True, env=os.environ | (env or {}))


@pytest.mark.parametrize("source", ["wheel", "git", "git-without-a-compiler"])
def test_a_copy_installed_outside_the_checkout_serves(model, reference, tmp_path, source):
    target = f"git+file://{ROOT}"
    if source == "wheel":
        # The wheel is built from the source archive, so a file that either lacks fails the test.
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


def test_the_install_for_make_run_serves_any_model_without_test_tools(model, reference, tmp_path):
    need(platform.system() == "Linux", "Linux, for NIXL")
    run("git", "clone", "--quiet", ROOT, tmp_path / "clone")
    run("make", "-C", tmp_path / "clone", "install-serving", f"PYTHON={sys.executable}")
    venv = tmp_path / "clone/.venv"
    (packages,) = venv.glob("lib/*/site-packages")
    installed = {path.name for path in packages.iterdir()}
    assert not installed & {"pytest", "mypy", "transformers", "ray", "pyarrow"}
    assert len(installed & {"nixl_cu12", "nixl_cu13"}) == 1

    with Up(model, "--transport=nixl", program=[venv / "bin/pdmesh"], cwd=venv) as mesh:
        prompt = tiny.prompt_of(40)
        assert mesh.tokens(prompt, 10) == reference.greedy(prompt, 10)
        decode = mesh.workers()["decode-0"]
        assert decode["pairings"][0]["transport"] == "nixl"
        assert decode["kernels"].startswith("native")

    gemma = architectures.save(tmp_path / "gemma", "gemma2")
    refused = subprocess.run([venv / "bin/pdmesh", "up", gemma, "--port=0"], capture_output=True)
    assert b"needs pdmesh's 'transformers' extra" in refused.stderr
    run("make", "-C", tmp_path / "clone", ".venv/.transformers")
    with Up(gemma, program=[venv / "bin/pdmesh"], cwd=venv) as mesh:
        assert mesh.tokens(prompt, 10) == architectures.PlainReference(gemma).greedy(prompt, 10)
