"""Packs the last commit's GPU bundle, and runs it in Triton's interpreter with no network.

The host is a new environment with only torch, Triton and transformers. GPU_HOST_PYTHON may name the
interpreter of another such environment, which has a real host's versions.
"""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.needs import need

pytestmark = pytest.mark.timeout(4000)

ROOT = Path(__file__).parents[2]


def output_of(*command, **options):
    return subprocess.check_output(list(map(str, command)), text=True, **options)


@pytest.fixture(scope="module")
def host_python(tmp_path_factory):
    need(platform.system() == "Linux", "Linux, for Triton")
    if given := os.environ.get("GPU_HOST_PYTHON"):
        return given
    venv = tmp_path_factory.mktemp("host")
    output_of(sys.executable, "-m", "venv", venv)
    triton = output_of(sys.executable, "-c", "import triton; print(triton.__version__)").strip()
    packages = ["torch", f"triton=={triton}", "transformers"]
    output_of(venv / "bin/pip", "install", "-c", ROOT / "constraints.txt", *packages)
    return venv / "bin/python"


@pytest.fixture(scope="module")
def clone(tmp_path_factory, host_python):
    """A checkout in which `make gpu-bundle` has run."""
    clone = tmp_path_factory.mktemp("clone")
    output_of("git", "clone", "--quiet", ROOT, clone)
    version = output_of(
        host_python, "-c", "import sysconfig; print(sysconfig.get_python_version())"
    )
    host = f"GPU_PYTHON={version.strip()}", f"GPU_MACHINE={platform.machine()}"
    output_of("make", "-C", clone, "gpu-bundle", f"PYTHON={sys.executable}", *host)
    return clone


def run_offline(host_python, root, output, *options):
    """Returns the exit code, what was printed, and the saved report."""
    environ = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    environ |= {"PIP_CONFIG_FILE": os.devnull, "CUDA_VISIBLE_DEVICES": ""}
    command = [ROOT / "scripts/offline.sh", host_python, root / "benchmarks/gpu.py"]
    command += ["--output", output, *options]
    done = subprocess.run(command, env=environ, stdout=subprocess.PIPE, text=True)
    print(done.stdout, (output / "log.txt").read_text())  # pytest shows this if the test fails.
    return done.returncode, done.stdout, json.loads((output / "report.json").read_text())


def test_the_bundles_command_passes_in_the_interpreter_with_no_index(host_python, clone, tmp_path):
    archive = clone / "dist/pdmesh-gpu.tar.gz"
    assert archive.stat().st_size < 60 << 20
    output_of("tar", "-xf", archive, "-C", tmp_path)
    installed = output_of(host_python, "-m", "pip", "list", "--format=freeze")
    assert "pdmesh" not in installed
    assert "grpcio" not in installed

    output = tmp_path / "output"
    code, printed, report = run_offline(host_python, tmp_path / "pdmesh-gpu", output, "--interpret")
    assert code == 0
    assert "THESE FIGURES MEAN NOTHING" in printed
    assert (output / "report.txt").read_text() in printed
    assert (report["version"], report["interpreted"]) == (1, True)
    assert output_of("git", "-C", clone, "rev-parse", "HEAD").startswith(report["commit"])
    assert len(report["rates"]) == 6
    assert all(all(rate.values()) for rate in report["rates"])
    figures = report["figures"]
    assert figures["dense, logprob error"] < 0.01
    assert figures["moe, logprob error"] < 0.01
    assert figures["handoff GB/s, direct over grpc"] > 0
    assert figures["handoff GB/s, staged over grpc"] > 0
    assert " passed" in report["stages"][-1]["details"][0]
    assert output_of(host_python, "-m", "pip", "list", "--format=freeze") == installed


def test_a_checkout_carries_its_wheels_ignored_and_fails_without_a_gpu(
    host_python, clone, tmp_path
):
    code, printed, report = run_offline(host_python, clone, tmp_path, "--only", "card")
    assert code == 1
    assert [stage["status"] for stage in report["stages"]] == ["ok", "failed"]
    assert "finds no GPU; without one, pass --interpret" in printed
    assert output_of("git", "-C", clone, "status", "--porcelain") == ""
