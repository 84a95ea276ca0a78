"""A vLLM worker exits when one of vLLM's processes is stopped, and leaves none of them behind."""

import signal

import psutil
import pytest

from tests.support.processes import Cluster, eventually, freeze, has_ended
from tests.vllm.support import await_ready, vllm

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("num_ranks", "title", "name"),
    [(1, "EngineCore", "engine core"), (2, "EngineCore", "engine core"), (2, "TP1", "rank 1")],
)
def test_a_worker_exits_when_a_process_of_vllms_freezes(model, num_ranks, title, name):
    with Cluster(model) as mesh:
        mesh.bootstrap()
        worker = mesh.worker("decode-0", **vllm(tensor_parallel_size=num_ranks))
        await_ready(worker)
        processes = psutil.Process(worker.popen.pid).children(recursive=True)
        (victim,) = (process for process in processes if title in process.cmdline()[0])
        freeze(victim.pid)
        assert worker.wait() == 1
        assert f"vLLM's {name} is frozen" in worker.output
        eventually(lambda: all(map(has_ended, processes)))


def test_vllms_frozen_processes_end_with_a_worker_that_is_killed(model):
    with Cluster(model) as mesh:
        mesh.bootstrap()
        worker = mesh.worker("decode-0", **vllm(tensor_parallel_size=2))
        await_ready(worker)
        processes = psutil.Process(worker.popen.pid).children(recursive=True)
        worker.send(signal.SIGSTOP)
        frozen = [process for process in processes if process.cmdline()[0].startswith("VLLM")]
        assert len(frozen) == 3
        for process in frozen:
            freeze(process.pid)
        worker.send(signal.SIGKILL)
        try:
            eventually(lambda: all(map(has_ended, processes)), timeout_s=20)
        finally:
            for process in frozen:
                if not has_ended(process):
                    process.kill()
