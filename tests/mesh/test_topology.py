"""Tests a mesh whose processes join and leave in any order."""

import signal
import time

import pytest

from pdmesh.errors import RefusedError
from tests.support import tiny
from tests.support.needs import need_transport
from tests.support.ports import free_port
from tests.support.processes import eventually

PROMPTS = [tiny.prompt_of(300, seed) for seed in range(12)]


def check_answers(cluster, reference, prompts=PROMPTS[:1]):
    assert cluster.tokens_at_once(prompts, 8) == [reference.greedy(p, 8) for p in prompts]


@pytest.mark.slow
def test_workers_may_start_before_the_bootstrap_and_outlive_it(cluster, reference):
    port = free_port()
    cluster.address = f"127.0.0.1:{port}"
    cluster.worker("decode-0")
    cluster.gateway()
    cluster.worker("prefill-0").expect("waiting for the bootstrap")
    assert cluster.get("/health").status_code == 200
    assert cluster.get("/ready").status_code == cluster.request([5], 1).status_code == 503

    bootstrap = cluster.bootstrap(port, lease_s=3)
    cluster.worker("prefill-1")
    cluster.worker("decode-1")
    for decode in ("decode-0", "decode-1"):
        cluster.await_paired(decode, "prefill-0", "prefill-1")
    check_answers(cluster, reference, PROMPTS)
    for worker in cluster.workers().values():
        is_decode = worker["role"] == "decode"
        assert bool(worker["kv_bytes_received"]) is is_decode
        assert bool(worker["prompt_tokens_computed"]) is not is_decode

    for stop in (signal.SIGTERM, signal.SIGKILL):
        bootstrap.send(stop)
        bootstrap.wait()
        check_answers(cluster, reference, PROMPTS)
        bootstrap = cluster.bootstrap(port, lease_s=3)
    time.sleep(4.5)  # This outlasts the lease, within which each worker must register again.
    assert len(cluster.workers()) == 4
    check_answers(cluster, reference, PROMPTS)


def test_a_worker_that_all_peers_refuse_exits_and_the_mesh_keeps_serving(
    cluster, reference, tmp_path
):
    cluster.bootstrap()
    cluster.gateway()
    cluster.worker("prefill-0")
    cluster.worker("decode-0")
    cluster.await_paired("decode-0", "prefill-0")
    before = {name: worker["incarnation"] for name, worker in cluster.workers().items()}

    geometry = {"page_size": 32, "kv_layout": "hnd", "kv_cache_dtype": "bfloat16"}
    decode = cluster.worker("decode-odd", kv_conversion="refuse", **geometry)
    prefill = cluster.worker("prefill-odd", model=tiny.save_model(tmp_path, seed=1))
    while decode.popen.poll() is None or prefill.popen.poll() is None:
        check_answers(cluster, reference)
    assert decode.wait() == prefill.wait() == RefusedError.exit_code
    for line in [
        "dst_page_size: 16 on prefill-0, 32 on decode-odd; set --page-size",
        "dst_layout: nhd on prefill-0, hnd on decode-odd; set --kv-layout",
        "dst_dtype: float32 on prefill-0, bfloat16 on decode-odd; set --kv-cache-dtype",
    ]:
        assert line in decode.output
    assert "ready on" not in decode.output
    prefill.expect(r"fingerprint.weights: \w+ on prefill-odd, \w+ on decode-0; .* --model")
    eventually(lambda: {name: w["incarnation"] for name, w in cluster.workers().items()} == before)

    # Under its own revision the same worker has no peers, which is not an error.
    cluster.worker("decode-new", revision="next", **geometry).expect("ready on")
    check_answers(cluster, reference, PROMPTS)


@pytest.mark.slow
def test_the_auto_transport_picks_one_that_the_peer_has(cluster, reference):
    need_transport("mooncake")
    cluster.bootstrap()
    cluster.gateway()
    cluster.worker("prefill-auto", transport="auto")
    cluster.worker("prefill-grpc")
    cluster.worker("decode-auto", transport="auto")
    cluster.await_paired("decode-auto", "prefill-auto", "prefill-grpc")
    cluster.worker("decode-tcp", transport="mooncake_tcp")
    cluster.await_paired("decode-tcp", "prefill-auto")
    check_answers(cluster, reference, PROMPTS)
    workers = cluster.workers()
    agreed = {
        (pair["prefill"], name): pair["transport"]
        for name, worker in workers.items()
        for pair in worker["pairings"]
    }
    assert agreed == {
        ("prefill-auto", "decode-auto"): workers["decode-auto"]["transports"][0],
        ("prefill-grpc", "decode-auto"): "grpc",
        ("prefill-auto", "decode-tcp"): "mooncake_tcp",
        ("prefill-grpc", "decode-tcp"): None,
    }


@pytest.mark.slow
def test_local_prefill_covers_a_lost_prefill_worker_and_is_counted(cluster, reference):
    cluster.bootstrap(lease_s=2)
    cluster.gateway(local_prefill="fallback")
    prefill = cluster.worker("prefill-0")
    decode = cluster.worker("decode-0")
    cluster.await_paired("decode-0", "prefill-0")
    # The frozen worker stays listed until its lease ends, so the next request waits.
    prefill.send(signal.SIGSTOP)
    check_answers(cluster, reference)
    status = cluster.workers()["decode-0"]
    assert (status["prompt_tokens_computed"], status["fallbacks"]["local_prefill"]) == (300, 1)
    assert "computing the prompt of" in decode.output

    prefill.send(signal.SIGCONT)
    cluster.await_paired("decode-0", "prefill-0")
    check_answers(cluster, reference)
    assert cluster.workers()["decode-0"]["prompt_tokens_computed"] == 300
    cluster.await_idle()
