"""A real Slurm of the tests' own, with its controller in this network namespace."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.needs import need
from tests.support.processes import Process, eventually, run_cli

CONFIG = """\
ClusterName=test
SlurmctldHost={host}({address})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
PartitionName=all Nodes=ALL Default=YES State=UP
"""
MUNGE_FILES = {"key-file": "key", "socket": "munge.socket", "pid-file": "pid", "seed-file": "seed"}


def output(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=150, **options)


def need_slurm():
    need(shutil.which("slurmctld") and os.geteuid() == 0, "Slurm, and root")


@contextlib.contextmanager
def running_slurm(address, nodes):
    """`nodes` maps each node's name, which is also its address, to the command that enters it."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        host = socket.gethostname().partition(".")[0]
        config = CONFIG.format(host=host, address=address, folder=folder)
        config += "".join(f"NodeName={name} CPUs=4\n" for name in nodes)
        (folder / "slurm.conf").write_text(config)
        (folder / "key").write_bytes(os.urandom(128))
        monkeypatch = stack.enter_context(pytest.MonkeyPatch.context())
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        files = [f"--{option}={folder / name}" for option, name in MUNGE_FILES.items()]
        stack.enter_context(Process(["munged", "--foreground", "--force", *files]))
        eventually((folder / "munge.socket").exists)
        stack.enter_context(Process(["slurmctld", "-D"]))
        for name, enter in nodes.items():
            stack.enter_context(Process([*enter, "slurmd", "-D", "-N", name]))
        all_idle = f"{len(nodes)} idle\n"
        eventually(lambda: output("sinfo", "-ho", "%D %t").stdout == all_idle, "the nodes", 40)
        yield


def render(recipe, model, folder, *overrides):
    """Writes the recipe's script to job.sh in that folder."""
    overrides = ["sweep=", "gateway.local_prefill=never", *overrides]
    sets = [f"--set={override}" for override in overrides]
    rendered = run_cli("render", "slurm", recipe, "--model", model, *sets)
    assert rendered.returncode == 0, rendered.stderr
    (folder / "job.sh").write_text(rendered.stdout)


@contextlib.contextmanager
def serving_job(folder):
    """Submits job.sh, and waits until its mesh is ready."""
    job = output("sbatch", "--parsable", "job.sh", cwd=folder, check=True).stdout.strip()
    try:
        eventually(lambda: list(folder.glob("results/*/ready")), "the job's mesh", 240)
        yield
    finally:
        output("scancel", job)
        for log in sorted(folder.glob("**/*.log")) + list(folder.glob("slurm-*.out")):
            print(log.name, log.read_text(), sep="\n")  # pytest shows this if the test failed.
        eventually(lambda: not output("squeue", "-h").stdout)
