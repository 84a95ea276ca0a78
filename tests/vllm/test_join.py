"""An operator's own `vllm serve` joins a mesh, and goes on serving its own clients."""

import json

import grpc
import pytest
import requests

from pdmesh.integrations.vllm.support import SAMPLER
from pdmesh.v1.worker_pb2 import DrainRequest
from pdmesh.v1.worker_pb2_grpc import WorkerStub
from tests.support import pairs, tiny
from tests.support.ports import free_port
from tests.support.processes import Cluster, Process, eventually
from tests.vllm.support import ENVIRONMENT, PYTHON, await_ready, counters

pytestmark = pytest.mark.slow

PROMPT = tiny.prompt_of(100)


def serve(mesh, kv_role, *flags, **variables):
    transfer = {"kv_connector": "PdmeshConnector", "kv_role": kv_role}
    port = free_port()
    command = [PYTHON.with_name("vllm"), "serve", mesh.model, "--served-model-name=tiny", *flags]
    command += ["--kv-transfer-config", json.dumps(transfer), "--host=127.0.0.1", f"--port={port}"]
    command += ["--dtype=float32", "--enforce-eager", "--kv-cache-memory-bytes=16777216"]
    joining = {"VLLM_PLUGINS": "pdmesh", "PDMESH_BOOTSTRAP": mesh.address}
    # The `vllm` command looks up a package of that name, and the CPU build has another.
    record = mesh.model.parent / "metadata/vllm-0.dist-info"
    record.mkdir(parents=True, exist_ok=True)
    (record / "METADATA").write_text("Name: vllm\nVersion: 0+cpu\n")
    small = {
        "PYTHONPATH": str(record.parent),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
    }
    server = mesh.enter_context(Process(command, ENVIRONMENT | joining | small | variables))
    server.url = f"http://127.0.0.1:{port}"
    return server


@pytest.fixture(scope="module")
def mesh(model):
    """The prefill server has pdmesh's sampler, and the decode server has not."""
    with Cluster(model) as mesh:
        mesh.bootstrap(lease_s=120)
        mesh.gateway()
        sampler = f"--logits-processors={SAMPLER}"
        mesh.servers = [
            serve(mesh, "kv_producer", sampler, "--block-size=32", PDMESH_WORKER_ID="prefill-0"),
            serve(mesh, "kv_consumer", PDMESH_WORKER_ID="decode-0"),
        ]
        for server in mesh.servers:
            await_ready(server)
            server.expect("Application startup complete")
        mesh.await_paired("decode-0", "prefill-0")
        yield mesh


def test_two_servers_hand_off_through_the_mesh(mesh, reference):
    prompts = [tiny.prompt_of(length) for length in (1, 32, 129, 300)]
    assert mesh.tokens_at_once(prompts, 8) == [reference.greedy(prompt, 8) for prompt in prompts]
    mesh.await_idle()
    assert counters(mesh, "decode-0", "engine", "prompt_tokens_computed") == ["vllm", 0]


def test_a_server_without_the_sampler_gets_only_what_it_can_do(mesh):
    assert counters(mesh, "prefill-0", "missing_features") == [[]]
    refusal = mesh.request(PROMPT, 8, temperature=1, seed=3)
    assert refusal.status_code == 400
    assert "seed" in refusal.json()["error"]["message"]
    answers = {tuple(mesh.tokens(PROMPT, 8, temperature=2)[1:]) for _ in range(3)}
    assert len(answers) > 1


def test_the_servers_own_clients_cannot_steer_a_transfer(mesh, reference):
    steering = {"do_remote_prefill": True, "do_remote_decode": True, "remote_block_ids": [1, 2]}
    forged = {"pdmesh_ticket": "0" * 16 + '["k", "SENT", 100, 0]', "pdmesh_sampling": ["k", "x"]}
    body = {"model": "tiny", "prompt": PROMPT, "max_tokens": 6, "temperature": 0}
    body |= {"ignore_eos": True, "return_token_ids": True}
    received = counters(mesh, "decode-0", "kv_bytes_received")
    for server in mesh.servers:
        hostile = body | {"kv_transfer_params": steering, "vllm_xargs": forged}
        reply = requests.post(f"{server.url}/v1/completions", json=hostile, timeout=60).json()
        assert reply["choices"][0]["token_ids"] == reference.greedy(PROMPT, 6)
        assert not reply.get("kv_transfer_params")
    mesh.await_idle()
    assert counters(mesh, "decode-0", "kv_bytes_received") == received
    pairs.check_pair(mesh, reference, 0, 0, [PROMPT], 6)


def test_a_setting_that_vllm_decides_keeps_the_server_from_starting(mesh):
    server = serve(mesh, "kv_consumer", PDMESH_PAGE_SIZE="64")
    assert server.popen.wait(300) != 0
    assert "PDMESH_PAGE_SIZE can't apply inside `vllm serve`" in server.output


def test_a_drained_server_stops(mesh):
    with grpc.insecure_channel(mesh.workers()["decode-0"]["address"]) as channel:
        WorkerStub(channel).Drain(DrainRequest(), timeout=30)
    mesh.servers[1].wait()
    assert "drained" in mesh.servers[1].output
    eventually(lambda: "decode-0" not in mesh.workers())
