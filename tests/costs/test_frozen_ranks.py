"""A rank that is stopped takes its worker out of the mesh, and nothing else is mistaken for one."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pdmesh.runtime.watchdog import FROZEN_AFTER_CHECKS, RANK_CHECK_INTERVAL_S
from tests.support import tiny
from tests.support.processes import Cluster, events, eventually, freeze, has_ended, streamed_ids
from tests.support.ranks import process_of_rank

PROMPT = tiny.prompt_of(100)
TP2 = {"tensor_parallel_size": 2}
WORKERS = {
    "prefill-0": TP2,
    "prefill-1": {},
    "decode-0": TP2,
    "decode-1": TP2,
    "decode-2": {"data_parallel_size": 2},
}


@pytest.fixture(scope="module")
def cluster(model):
    """Each test uses up a worker of its own, so the tests run in the order of this file."""
    with Cluster(model) as mesh:
        mesh.bootstrap(lease_s=60)
        mesh.gateway(routing_policy="round_robin")
        mesh.processes = {name: mesh.worker(name, **shape) for name, shape in WORKERS.items()}
        for name in WORKERS:
            if name.startswith("decode"):
                mesh.await_paired(name, "prefill-0", "prefill-1")
        yield mesh


def freeze_rank(cluster, name):
    rank = process_of_rank(cluster.processes[name].popen.pid, 1)
    freeze(rank.pid)
    return rank


def check_has_left(cluster, name, rank):
    process = cluster.processes[name]
    assert process.wait() == 1
    assert f"{name}/rank-1 is frozen" in process.output
    assert "Traceback" not in process.output
    assert has_ended(rank)
    eventually(lambda: name not in cluster.workers())


def test_a_worker_that_is_suspended_with_its_rank_serves_again(cluster, reference):
    worker = cluster.processes["decode-0"]
    worker.send(signal.SIGSTOP)
    rank = freeze_rank(cluster, "decode-0")
    time.sleep((FROZEN_AFTER_CHECKS + 1) * RANK_CHECK_INTERVAL_S)
    worker.send(signal.SIGCONT)
    time.sleep(0.1)  # The worker wakes first, and finds its rank still stopped.
    rank.resume()
    eventually(lambda: cluster.workers()["decode-0"]["state"] == "ready")
    assert cluster.tokens_at_once([PROMPT] * 8, 4) == [reference.greedy(PROMPT, 4)] * 8
    assert worker.popen.poll() is None


def test_an_idle_worker_leaves_when_a_replicas_rank_freezes(cluster):
    check_has_left(cluster, "decode-2", freeze_rank(cluster, "decode-2"))


def test_prompts_move_when_a_prefill_workers_rank_freezes(cluster, reference):
    prompts = [tiny.prompt_of(50, seed) for seed in range(1, 7)]
    rank = freeze_rank(cluster, "prefill-0")
    assert cluster.tokens_at_once(prompts, 4) == [reference.greedy(p, 4) for p in prompts]
    check_has_left(cluster, "prefill-0", rank)
    assert cluster.metric("pdmesh_failovers_total", kind="handoff_failed")


def test_streams_and_new_requests_move_when_a_decode_workers_rank_freezes(cluster):
    expected = cluster.tokens(PROMPT, 50)
    streams = [events(cluster.request(PROMPT, 50, stream=True)) for _ in range(2)]
    rank = freeze_rank(cluster, "decode-0")
    with ThreadPoolExecutor() as pool:
        new = pool.submit(cluster.tokens_at_once, [PROMPT] * 2, 4)
        assert [streamed_ids(list(stream)) for stream in streams] == [expected] * 2
        assert new.result() == [expected[:4]] * 2
    check_has_left(cluster, "decode-0", rank)
    assert cluster.metric("pdmesh_failovers_total", kind="worker_lost")


def test_a_frozen_rank_ends_with_a_worker_that_is_killed(cluster):
    worker = cluster.processes["decode-1"]
    worker.send(signal.SIGSTOP)  # So the worker can't be the one that ends its rank.
    rank = freeze_rank(cluster, "decode-1")
    worker.send(signal.SIGKILL)
    try:
        eventually(lambda: has_ended(rank), "the rank to end", timeout_s=20)
    finally:
        if not has_ended(rank):
            rank.kill()
