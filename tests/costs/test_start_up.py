"""Ctrl-C, and a full disk, while a command or a service is starting."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from pdmesh.runtime.cores import this_machine
from tests.support.needs import need
from tests.support.ports import free_port
from tests.support.processes import PATIENCE_S, PDMESH, eventually, has_ended

SCRIPT = [str(Path(sys.executable).with_name("pdmesh"))]


def has_loaded(library):
    return lambda process: library in Path(f"/proc/{process.pid}/maps").read_text()


def runs(module):
    return lambda process: module in process.cmdline()


def has_child(*conditions):
    return lambda process: any(
        all(condition(child) for condition in conditions) for child in process.children(True)
    )


def handles_sigint(process):
    """Python does so from early in its own start, until the program's first line."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split("SigCgt:")[1].split()[0], 16) >> (signal.SIGINT - 1) & 1


def interrupt(command, is_the_moment):
    """Sends SIGINT to the command's process group, as a terminal does. Returns its output."""
    process = psutil.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, process_group=0
    )
    try:
        deadline = time.monotonic() + PATIENCE_S
        while True:
            assert process.poll() is None, process.stdout.read()
            assert time.monotonic() < deadline
            with contextlib.suppress(psutil.NoSuchProcess, OSError):
                if is_the_moment(process):
                    break
            time.sleep(0.002)
        children = process.children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        output, _ = process.communicate(timeout=PATIENCE_S)
    finally:
        if process.poll() is None:
            process.kill()
    assert process.returncode in (0, 130, -signal.SIGINT), output
    eventually(lambda: all(map(has_ended, children)), "its processes to end", timeout_s=10)
    return output.decode()


RANK = runs("pdmesh.engine.executor.child_ranks")
UP_MOMENTS = {
    "its own imports": has_loaded("pydantic_core"),
    "the bootstrap's interpreter": has_child(runs("pdmesh.services.bootstrap"), handles_sigint),
    "the gateway's imports": has_child(runs("pdmesh.gateway"), has_loaded("pydantic_core")),
}


@pytest.mark.parametrize("moment", UP_MOMENTS)
def test_ctrl_c_while_up_starts_prints_no_traceback(model, moment):
    output = interrupt([*SCRIPT, "up", "--model", model, "--port=0"], UP_MOMENTS[moment])
    assert "Traceback" not in output
    assert "KeyboardInterrupt" not in output


def test_ctrl_c_while_a_command_becomes_its_service_prints_nothing():
    def is_the_moment(process):
        return runs("pdmesh.services.bootstrap")(process) and handles_sigint(process)

    assert interrupt([*PDMESH, "bootstrap", "--port=0"], is_the_moment) == ""


def test_ctrl_c_while_a_worker_starts_its_rank_prints_no_traceback(model):
    flags = "--model", model, "--tensor-parallel-size=2", f"--bootstrap=127.0.0.1:{free_port()}"
    output = interrupt([*PDMESH, "decode", *flags], has_child(RANK, handles_sigint))
    assert "Traceback" not in output
    assert "KeyboardInterrupt" not in output


@pytest.fixture
def on_full_disk(tmp_path):
    """Runs pdmesh with its temporary folder on a small file system that is full."""
    unshare = ["unshare", "--mount", "--map-root-user"]
    need(subprocess.run([*unshare, "true"]).returncode == 0, "a mount namespace")

    def run(*arguments):
        fill = 'mount -t tmpfs -o size=4k tmpfs "$TMPDIR" && echo > "$TMPDIR/filler" && exec "$@"'
        # tempfile would pass over a full folder, and take the next one that it knows.
        main = (
            "import os, tempfile; tempfile.tempdir = os.environ['TMPDIR']; "
            "from pdmesh.cli.main import main; main()"
        )
        command = [*unshare, "sh", "-c", fill, "sh", sys.executable, "-c", main, *arguments]
        environ = os.environ | {"TMPDIR": str(tmp_path)}
        return subprocess.run(
            list(map(str, command)), capture_output=True, text=True, env=environ, timeout=PATIENCE_S
        )

    return run


@pytest.mark.skipif(this_machine().num_threads < 2, reason="one core is not shared through a file")
def test_up_on_a_full_disk_fails_with_one_line(on_full_disk, model, tmp_path):
    result = on_full_disk("up", "--model", model, "--port=0")
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "No space left on device" in line
    assert str(tmp_path) in line
