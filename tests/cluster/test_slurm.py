"""Runs the rendered batch script under a real one-node Slurm, which these tests start."""

import json
import os
import signal
from functools import partial

import pytest

from tests.support import slurm as support
from tests.support import tiny
from tests.support.hosts import ip, need_own_network
from tests.support.needs import need
from tests.support.processes import Client, eventually
from tests.support.shared import ROOT
from tests.support.slurm import output
from tests.vllm import support as vllm

RECIPE = ROOT / "recipes" / "smollm2-135m" / "bf16" / "disaggregated" / "1p1d.yaml"
render = partial(support.render, RECIPE)


@pytest.fixture(scope="module")
def slurm():
    support.need_slurm()
    need_own_network()
    # Slurm resolves names only where an address other than loopback's is configured.
    ip("address add 10.79.0.1/32 dev lo")
    try:
        with support.running_slurm("127.0.0.1", {"localhost": []}):
            yield
    finally:
        ip("address delete 10.79.0.1/32 dev lo")


def test_a_slurm_job_runs_its_benchmark_and_ends(slurm, model, tmp_path):
    render(
        model, tmp_path, "benchmark.vocab_size=300", "benchmark.output_len=8", "name=it's $(odd)"
    )
    assert output("sbatch", "--wait", "job.sh", cwd=tmp_path).returncode == 0
    result = json.loads(next(tmp_path.glob("results/*/benchmark/result.json")).read_text())
    assert (result["name"], result["status"]) == ("it's $(odd)", "passed")
    assert [point["requests"] for point in result["benchmark"]["points"]] == [2, 8, 16]


def test_a_worker_that_cannot_start_fails_the_slurm_job(slurm, model, tmp_path):
    render(model, tmp_path, "decode.context_length=9999")
    assert output("sbatch", "--wait", "job.sh", cwd=tmp_path).returncode != 0
    assert "decode-0 exited with code 2" in next(tmp_path.glob("slurm-*.out")).read_text()


def test_a_slurm_job_without_a_benchmark_serves_and_restarts_a_dead_worker(
    slurm, model, reference, tmp_path
):
    render(model, tmp_path, "benchmark=")
    with support.serving_job(tmp_path):
        mesh = Client("http://127.0.0.1:8000")
        os.kill(mesh.workers()["decode-0"]["pid"], signal.SIGKILL)
        eventually(lambda: not mesh.is_ready())
        eventually(mesh.is_ready)
        assert mesh.tokens([5, 6], 4) == reference.greedy([5, 6], 4)


def test_a_slurm_job_runs_vllm_workers(slurm, tmp_path):
    need(vllm.PYTHON.exists(), "vLLM; run `make install-vllm`")
    folder = tiny.save_model(tmp_path / "model", **vllm.TINY_SHAPE)
    settings = [f"workers.{name}={value}" for name, value in vllm.ENGINE.items()]
    benchmark = ["benchmark.vocab_size=300", "benchmark.output_len=8"]
    render(folder, tmp_path, "workers.max_total_tokens=4096", *settings, *benchmark)
    assert output("sbatch", "--wait", "job.sh", cwd=tmp_path).returncode == 0
    result = json.loads(next(tmp_path.glob("results/*/benchmark/result.json")).read_text())
    assert result["status"] == "passed"
    assert "kernels cpu_attn" in next(tmp_path.glob("results/*/**/decode-0.log")).read_text()
