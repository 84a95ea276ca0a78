"""Faults during a handoff. After each, answers equal an undisturbed run's and no page leaks."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import tiny
from tests.support.fault_mesh import FaultyMesh
from tests.support.handoff_faults import PROMPT, HandoffFaults
from tests.support.needs import need_transport, quick
from tests.support.processes import events, eventually, streamed_ids

USUAL = ["mooncake_tcp", "nixl-tcp", "grpc-staged"]
VARIANTS = quick([*USUAL, "nixl-direct", "grpc-direct"], *USUAL)


@pytest.fixture(scope="module", params=VARIANTS)
def running(request, model, tmp_path_factory):
    transport, _, variant = request.param.partition("-")
    need_transport(transport)
    env = {"UCX_TLS": "tcp"} if variant == "tcp" else {}
    with FaultyMesh(model, tmp_path_factory.mktemp("faults"), transport, **env) as mesh:
        mesh.start_all(kv_layout="hnd" if variant == "staged" else "nhd")
        mesh.reads_ahead = variant == "staged"
        mesh.reads_need_the_peer = request.param != "nixl-direct"
        yield mesh


@pytest.fixture
def mesh(running, reference):
    running.post("/flush_cache")
    yield running
    running.recover()
    computed = running.worker_field("decode", "prompt_tokens_computed")
    prompts = [tiny.prompt_of(40, seed) for seed in range(10)]
    assert running.tokens_at_once(prompts, 8) == [reference.greedy(p, 8) for p in prompts]
    assert running.worker_field("decode", "prompt_tokens_computed") == computed
    assert "Traceback" not in running.decode.output + running.prefill.output


class TestBuiltInEngine(HandoffFaults):
    """Runs the cases that all engines share."""


def test_corrupted_kv_bytes_change_the_answer(mesh, reference):
    """This shows that the comparisons with transformers depend on the transferred bytes."""
    expected = reference.greedy(PROMPT, 8)
    with mesh.fault("spoil"):
        found = mesh.tokens(PROMPT, 8)
    assert found[0] == expected[0]
    assert found[1:] != expected[1:]


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_during_prefill_aborts_the_request_on_both_workers(mesh, stream):
    computed = mesh.worker_field("prefill", "prompt_tokens_computed")
    with mesh.fault("stuck", 32):
        with mesh.connect_and_ask(tiny.prompt_of(250), max_tokens=6, stream=stream):
            eventually(lambda: mesh.worker_field("prefill", "pages_in_use"))
        eventually(lambda: mesh.worker_field("prefill", "requests_active") == 0, timeout_s=10)
    mesh.await_idle()
    assert mesh.worker_field("prefill", "prompt_tokens_computed") < computed + 250


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_during_decode_or_in_the_queue_frees_the_request(mesh, stream):
    with mesh.fault("slow"), mesh.connect_and_ask([5], max_tokens=250, stream=stream) as first:
        eventually(lambda: mesh.worker_field("decode", "pages_in_use"))
        with mesh.connect_and_ask(tiny.prompt_of(250), max_tokens=6):
            eventually(lambda: mesh.worker_field("decode", "requests_active") == 2)
        eventually(lambda: mesh.worker_field("decode", "requests_active") == 1, timeout_s=4)
        first.close()
        # If it were left to finish, the request would take over 12 s.
        eventually(lambda: mesh.worker_field("decode", "pages_in_use") == 0, timeout_s=4)


def test_a_prefill_worker_killed_during_a_read_is_covered_and_can_restart_on_its_port(
    mesh, reference
):
    port = mesh.worker_field("prefill", "address").rpartition(":")[2]
    with ThreadPoolExecutor() as pool, mesh.fault("hold"):
        answer = pool.submit(mesh.with_fallback.tokens, PROMPT, 8)
        mesh.await_held_read()
        mesh.prefill.popen.kill()
        assert answer.result() == reference.greedy(PROMPT, 8)
        eventually(lambda: not mesh.is_ready(), timeout_s=5)
        assert mesh.has_held_reads_in_quarantine()
    mesh.start_prefill(port=port)


def test_a_late_read_from_a_thawed_prefill_worker_corrupts_no_other_request(mesh, reference):
    with ThreadPoolExecutor() as pool, mesh.fault("hold"):
        answer = pool.submit(mesh.with_fallback.tokens, PROMPT, 8)
        mesh.await_held_read()
        mesh.prefill.send(signal.SIGSTOP)
    assert answer.result() == reference.greedy(PROMPT, 8)
    decode = mesh.workers()["decode-0"]
    if mesh.reads_need_the_peer:
        assert mesh.has_held_reads_in_quarantine()
    else:
        assert decode["pages_quarantined"] == 0
    # The next prompt fills the remaining pages, and its answer waits until the read has landed.
    left = decode["pages_total"] - decode["pages_quarantined"]
    other = tiny.prompt_of(left * decode["page_size"] - 8, seed=1)
    with mesh.fault("stuck", len(other)):
        stream = events(mesh.with_fallback.request(other, 8, stream=True))
        first = next(stream)
        assert mesh.worker_field("decode", "pages_in_use") == left
        mesh.prefill.send(signal.SIGCONT)
        eventually(lambda: mesh.worker_field("decode", "pages_quarantined") == 0)
    assert streamed_ids([first, *stream]) == reference.greedy(other, 8)


def test_reads_that_keep_failing_open_a_breaker_which_closes_by_itself(mesh):
    with mesh.fault("down"):
        response = mesh.request(PROMPT, 8, stream=True)
        eventually(lambda: not mesh.is_ready(), timeout_s=5)
        (pairing,) = mesh.worker_field("decode", "pairings")
        assert pairing["state"] == "suspended"
        assert "injected" in pairing["reason"]
        response.close()


@pytest.mark.slow
def test_prefill_frees_its_pages_at_once_when_decode_dies_in_a_handoff(mesh):
    with ThreadPoolExecutor() as pool, mesh.fault("hold"):
        response = pool.submit(mesh.request, PROMPT, 8)
        mesh.await_held_read()
        failed = mesh.worker_field("prefill", "handoffs_failed")
        mesh.decode.popen.kill()
        assert response.result().status_code == 503
        mesh.await_idle()
        # A release by `hold_timeout_s` would have counted as a failed handoff.
        assert mesh.worker_field("prefill", "handoffs_failed") == failed
    mesh.decode = mesh.worker("decode-0", max_total_tokens=256, **mesh.worker_options)


def test_checksums_keep_corrupted_kv_from_being_used(model, reference, tmp_path):
    with FaultyMesh(model, tmp_path, "grpc") as mesh:
        mesh.start_all(kv_checksum=True, kv_layout="vectorized_5d", page_size=8)
        with mesh.fault("spoil"):
            assert mesh.with_fallback.tokens(PROMPT, 8) == reference.greedy(PROMPT, 8)
        assert "the checksum of tokens 0 to 32 from rank 0 doesn't match" in mesh.decode.output
        assert mesh.worker_field("decode", "fallbacks")["local_prefill"] == 1
        mesh.await_idle()


@pytest.mark.slow
def test_a_worker_whose_pool_is_stuck_in_quarantine_exits_to_be_restarted(model, tmp_path):
    with FaultyMesh(model, tmp_path, "grpc") as mesh:
        mesh.start_all(chunk_tokens=256, transfer_timeout_s=1)
        with mesh.fault("hold"):
            assert mesh.request(tiny.prompt_of(200), 8).status_code == 503
            assert mesh.decode.wait() == 1
        assert "transfer_timeout_s" in mesh.decode.output
        assert "hold over half of a pool" in mesh.decode.output
