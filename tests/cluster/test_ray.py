"""Runs a mesh on two Ray nodes, each in a network namespace with no route out."""

import os
import secrets
import signal
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support import tiny
from tests.support.hosts import SWITCH, WITH_OWN_SYSFS, hosts
from tests.support.needs import need
from tests.support.processes import (
    PDMESH,
    Process,
    Up,
    events,
    eventually,
    has_ended,
    run_cli,
    streamed_ids,
)
from tests.vllm import support as vllm

pytestmark = pytest.mark.timeout(500)

RAY = [str(Path(sys.executable).with_name("ray")), "start", "--block", "--disable-usage-stats"]
SMALL = ["--num-cpus=2", "--num-gpus=0", "--object-store-memory=100000000"]
ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ADDRESS": f"{SWITCH}:6379",
    "UCX_TLS": "tcp",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}
PROMPT = tiny.prompt_of(300)
SPANNING = {"workers__tp_size": 2, "workers__ranks_per_node": 1}


@pytest.fixture(scope="module")
def other_node():
    """Starts Ray's head in this namespace and a second node, and yields that node's address."""
    with hosts(1) as (host,), tempfile.TemporaryDirectory(prefix="ray") as folder:
        head = [
            "--head",
            f"--node-ip-address={SWITCH}",
            "--include-dashboard=false",
            f"--temp-dir={folder}",
        ]
        with Process(
            [*WITH_OWN_SYSFS, *RAY, *SMALL, *head], ENV | {"PYTHONUNBUFFERED": "1"}
        ) as first:
            first.expect("Ray runtime started")
            joining = [f"--address={ENV['RAY_ADDRESS']}", f"--node-ip-address={host.address}"]
            with Process(
                [*host.enter, *RAY, *SMALL, *joining], ENV | {"PYTHONUNBUFFERED": "1"}
            ) as second:
                second.expect("Ray runtime started")
                yield host.address
                second.send(signal.SIGTERM)
                second.wait()
            first.send(signal.SIGTERM)
            first.wait()


def network_namespace(pid):
    return os.readlink(f"/proc/{pid}/ns/net")


def on_ray(model, *options, **settings):
    return Up(
        model, "--launcher=ray", *options, program=[*WITH_OWN_SYSFS, *PDMESH], env=ENV, **settings
    )


def test_a_mesh_serves_across_ray_nodes_and_outlives_a_workers_death(model, reference, other_node):
    with on_ray(model, "--prefill=2", "--decode=2") as mesh:
        workers = mesh.workers()
        assert {w["address"].rpartition(":")[0] for w in workers.values()} == {SWITCH, other_node}
        prompts = [tiny.prompt_of(100, seed) for seed in range(8)]
        assert mesh.tokens_at_once(prompts, 8) == [reference.greedy(p, 8) for p in prompts]

        expected = mesh.tokens(PROMPT, 2000)
        stream = events(mesh.request(PROMPT, 2000, stream=True))
        begun = [next(stream)]
        (lost,) = (
            w for w in mesh.workers().values() if w["role"] == "decode" and w["requests_active"]
        )
        psutil.Process(lost["pid"]).parent().kill()  # The worker dies with its Ray actor.
        assert streamed_ids([*begun, *stream]) == expected
        assert mesh.metric("pdmesh_failovers_total", kind="worker_lost") == 1
        eventually(
            lambda: mesh.workers().get(lost["id"], lost)["incarnation"] != lost["incarnation"]
        )
        eventually(lambda: {worker["state"] for worker in mesh.workers().values()} == {"ready"})
        processes = [psutil.Process(worker["pid"]) for worker in mesh.workers().values()]
    eventually(lambda: all(map(has_ended, processes)), timeout_s=10)


def test_a_mesh_on_ray_grows_switches_shrinks_and_stops(model, reference, other_node):
    def change(path, **body):
        return mesh.post(path, **body).json()

    with on_ray(model) as mesh:
        assert change("/scale", prefill=2)["started"] == ["prefill-1"]
        assert "Ray would have 0" in change("/scale", decode=3)["error"]["message"]
        assert change("/switch", worker="prefill-1", role="decode")["switched"]
        assert change("/drain", worker="decode-0") == {"worker": "decode-0"}
        switched = mesh.workers()["prefill-1"]
        psutil.Process(switched["pid"]).kill()
        eventually(lambda: mesh.workers().get("prefill-1", switched)["pid"] != switched["pid"])
        eventually(mesh.is_ready)
        workers = mesh.workers()
        roles = {name: worker["role"] for name, worker in workers.items()}
        assert roles == {"prefill-0": "prefill", "prefill-1": "decode"}
        assert mesh.tokens(PROMPT, 8) == reference.greedy(PROMPT, 8)
        processes = [psutil.Process(worker["pid"]) for worker in workers.values()]
        assert run_cli("down", "--url", mesh.url).returncode == 0
        assert all(map(has_ended, processes))
        assert mesh.wait() == 0


def remote_rank():
    words = {"pdmesh.services.decode", "--node-rank=1"}
    descendants = psutil.Process().children(recursive=True)
    (rank,) = (p for p in descendants if not has_ended(p) and words <= set(p.cmdline()))
    return rank


def test_a_workers_ranks_span_two_ray_nodes_and_restart_together(model, reference, other_node):
    with on_ray(model, **SPANNING, decode__kv_layout="hnd") as mesh:
        assert mesh.tokens(PROMPT, 8) == reference.greedy(PROMPT, 8)
        first = mesh.workers()["decode-0"]
        rank = remote_rank()
        assert network_namespace(rank.pid) != network_namespace(first["pid"])
        rank.kill()
        eventually(lambda: not mesh.is_ready())
        eventually(mesh.is_ready)
        assert mesh.tokens(PROMPT, 8) == reference.greedy(PROMPT, 8)


def test_a_worker_restarts_when_its_other_node_freezes_or_loses_its_actor(
    model, reference, other_node
):
    with on_ray(model, "--prefill=0", **SPANNING, gateway__local_prefill="fallback") as mesh:
        for freezes in (True, False):
            rank = remote_rank()
            actor = rank.parent()
            processes = [rank, actor, psutil.Process(mesh.workers()["decode-0"]["pid"])]
            fail = rank.suspend if freezes else actor.kill
            fail()
            eventually(lambda processes=processes: all(map(has_ended, processes)))
            mesh.expect("node 1 has died or doesn't answer")
            eventually(mesh.is_ready)
            assert mesh.tokens(PROMPT, 8) == reference.greedy(PROMPT, 8)


def test_a_mesh_that_does_not_fit_the_ray_cluster_is_refused(model, other_node):
    options = "--launcher=ray", "--port=0", "--model", model, "--decode=4"
    result = run_cli("up", *options, env=os.environ | ENV)
    assert result.returncode == 2
    assert "decode-3 needs 1 nodes" in result.stderr


def test_workers_on_both_ray_nodes_run_under_a_relative_engine_python(model, other_node, tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nUNDER_ENGINE_PYTHON=1 exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    with on_ray(model, "--decode=2", workers__engine_python=os.path.relpath(python)) as mesh:
        for worker in mesh.workers().values():
            assert "UNDER_ENGINE_PYTHON" in psutil.Process(worker["pid"]).environ()


def test_a_ray_node_that_lacks_the_engine_python_says_so(model, other_node, tmp_path):
    options = "--launcher=ray", "--port=0", "--model", model, "--prefill=0"
    missing = f"--set=decode.engine_python={tmp_path}/gone"
    result = run_cli("up", *options, missing, env=os.environ | ENV)
    assert result.returncode == 2
    assert f"engine_python is {tmp_path}/gone, which doesn't exist" in result.stderr


def test_vllm_workers_hand_off_between_two_ray_nodes(other_node, tmp_path):
    need(vllm.PYTHON.exists(), "vLLM; run `make install-vllm`")
    folder = tiny.save_model(tmp_path, **vllm.TINY_SHAPE)
    settings = {f"workers__{name}": value for name, value in vllm.ENGINE.items()}
    with on_ray(folder, "--decode=2", workers__max_total_tokens=1024, **settings) as mesh:
        workers = mesh.workers().values()
        assert len({network_namespace(worker["pid"]) for worker in workers}) == 2
        expected = tiny.Reference(folder).greedy(PROMPT, 8)
        assert mesh.tokens_at_once([PROMPT] * 4, 8) == [expected] * 4
