"""Runs the rendered batch script under a real one-node Slurm, which these tests start."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.hosts import need_own_network
from tests.support.needs import need
from tests.support.processes import Client, Process, eventually, run_cli
from tests.support.shared import ROOT
from tests.vllm import support as vllm

RECIPE = ROOT / "recipes" / "smollm2-135m" / "bf16" / "disaggregated" / "1p1d.yaml"
CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=localhost Default=YES State=UP
"""


def output(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=150, **options)


@pytest.fixture(scope="module")
def slurm():
    need(shutil.which("slurmctld") and os.geteuid() == 0, "Slurm, and root")
    need_own_network()
    with contextlib.ExitStack() as stack:
        # Slurm resolves names only where an address other than loopback's is configured.
        output("ip", "address", "add", "10.79.0.1/32", "dev", "lo", check=True)
        stack.callback(output, "ip", "address", "delete", "10.79.0.1/32", "dev", "lo")
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "slurm.conf").write_text(
            CONFIG.format(host=socket.gethostname().partition(".")[0], folder=folder)
        )
        (folder / "key").write_bytes(os.urandom(128))
        monkeypatch = stack.enter_context(pytest.MonkeyPatch.context())
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        files = {
            "key-file": "key",
            "socket": "munge.socket",
            "pid-file": "pid",
            "seed-file": "seed",
        }
        munge = [
            "munged",
            "--foreground",
            "--force",
            *(f"--{k}={folder / v}" for k, v in files.items()),
        ]
        stack.enter_context(Process(munge))
        eventually((folder / "munge.socket").exists)
        stack.enter_context(Process(["slurmctld", "-D"]))
        stack.enter_context(Process(["slurmd", "-D", "-N", "localhost"]))
        eventually(
            lambda: "idle\n" in output("sinfo", "-ho", "%t").stdout, "the node", timeout_s=40
        )
        yield


def render(model, folder, *overrides):
    rendered = run_cli(
        "render",
        "slurm",
        RECIPE,
        "--model",
        model,
        "--set=sweep=",
        "--set=gateway.local_prefill=never",
        *(f"--set={o}" for o in overrides),
    )
    assert rendered.returncode == 0, rendered.stderr
    (folder / "job.sh").write_text(rendered.stdout)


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
    job = output("sbatch", "--parsable", "job.sh", cwd=tmp_path, check=True).stdout.strip()
    try:
        eventually(lambda: list(tmp_path.glob("results/*/ready")))
        mesh = Client("http://127.0.0.1:8000")
        os.kill(mesh.workers()["decode-0"]["pid"], signal.SIGKILL)
        eventually(lambda: not mesh.is_ready())
        eventually(mesh.is_ready)
        assert mesh.tokens([5, 6], 4) == reference.greedy([5, 6], 4)
    finally:
        output("scancel", job)
        eventually(lambda: not output("squeue", "-h").stdout)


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
