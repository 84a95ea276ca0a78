"""A vLLM worker exits when one of vLLM's processes is stopped, and leaves none of them behind."""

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
