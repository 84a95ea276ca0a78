"""After each fault the answers equal an undisturbed run's, and the pools are at baseline."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import tiny
from tests.support.fault_mesh import Faulty
from tests.support.needs import need_transport, quick
from tests.support.processes import events, eventually, streamed_ids

PROMPT = tiny.prompt_of(100)


USUAL = ["mooncake_tcp", "nixl-tcp", "grpc-staged"]
VARIANTS = quick([*USUAL, "nixl-direct", "grpc-direct"], *USUAL)


@pytest.fixture(scope="module", params=VARIANTS)
def running(request, model, tmp_path_factory):
    transport, _, way = request.param.partition("-")
    need_transport(transport)
    env = {"UCX_TLS": "tcp"} if way == "tcp" else {}
    with Faulty(model, tmp_path_factory.mktemp("faults"), transport, **env) as mesh:
        mesh.begin(kv_layout="hnd" if way == "staged" else "nhd")
        mesh.reads_need_the_peer = request.param != "nixl-direct"
        yield mesh


@pytest.fixture
def mesh(running, reference):
    running.post("/flush_cache")
    yield running
    running.thaw()
    running.await_idle()
    running.await_paired("decode-0", "prefill-0")
    computed = running.count("decode", "prompt_tokens_computed")
    prompts = [tiny.prompt_of(40, seed) for seed in range(10)]
    assert running.tokens_at_once(prompts, 8) == [reference.greedy(p, 8) for p in prompts]
    assert running.count("decode", "prompt_tokens_computed") == computed
    assert "Traceback" not in running.decode.output + running.prefill.output


def test_spoiled_bytes_change_the_answer(mesh, reference):
    """So the comparisons with transformers do depend on what the transport delivered."""
    expected = reference.greedy(PROMPT, 8)
    with mesh.fault("spoil"):
        found = mesh.tokens(PROMPT, 8)
    assert found[0] == expected[0]
    assert found[1:] != expected[1:]


def test_a_failed_read_is_tried_again_and_bans_nobody(mesh, reference):
    before = mesh.count("decode", "handoffs_failed")
    with mesh.fault("fail"):
        assert mesh.tokens(PROMPT, 8) == reference.greedy(PROMPT, 8)
    assert mesh.count("decode", "handoffs_failed") == before + 1


def test_chunks_move_while_later_ones_are_computed(mesh):
    def progress():
        workers = mesh.workers()
        return workers["decode-0"]["kv_bytes_received"], workers["prefill-0"][
            "prompt_tokens_computed"
        ]

    received, computed = progress()
    with mesh.fault("stuck", 128), mesh.connect_and_ask(tiny.prompt_of(250), max_tokens=2):
        now = eventually(lambda: (now := progress())[0] > received and now)
    assert now[1] < computed + 250


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_during_prefill_stops_both_sides(mesh, stream):
    computed = mesh.count("prefill", "prompt_tokens_computed")
    with mesh.fault("stuck", 32):
        with mesh.connect_and_ask(tiny.prompt_of(250), max_tokens=6, stream=stream):
            eventually(lambda: mesh.count("prefill", "pages_in_use"))
        eventually(lambda: mesh.count("prefill", "requests_active") == 0, timeout_s=10)
    mesh.await_idle()
    assert mesh.count("prefill", "prompt_tokens_computed") < computed + 250


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_during_decode_or_in_the_queue_frees_its_place(mesh, stream):
    with mesh.fault("slow"), mesh.connect_and_ask([5], max_tokens=250, stream=stream) as first:
        eventually(lambda: mesh.count("decode", "pages_in_use"))
        with mesh.connect_and_ask(tiny.prompt_of(250), max_tokens=6):
            eventually(lambda: mesh.count("decode", "requests_active") == 2)
        eventually(lambda: mesh.count("decode", "requests_active") == 1, timeout_s=4)
        first.close()
        # Left to finish, it would take over 12 s.
        eventually(lambda: mesh.count("decode", "pages_in_use") == 0, timeout_s=4)


def test_pages_that_an_abandoned_read_can_reach_go_to_nobody(mesh, reference):
    other = tiny.prompt_of(240)
    with ThreadPoolExecutor() as pool, mesh.fault("hold"):
        with mesh.connect_and_ask(PROMPT):
            mesh.await_held_read()
        eventually(lambda: mesh.count("decode", "pages_quarantined") == 2)
        # This one needs the whole pool, and so must wait for the read to land.
        answer = pool.submit(mesh.tokens, other, 10)
        eventually(lambda: mesh.count("decode", "requests_active") == 1)
        assert mesh.count("decode", "pages_in_use") == 0
    assert answer.result() == reference.greedy(other, 10)


def test_a_read_after_prefill_has_let_go_is_never_used(mesh, reference):
    with mesh.fault("hold"):
        stream = mesh.request(PROMPT, 8, stream=True)
        eventually(lambda: mesh.count("prefill", "pages_in_use") == 0)
        mesh.post("/flush_cache")
    assert streamed_ids(stream) == reference.greedy(PROMPT, 8)
    assert "hold_timeout_s" in mesh.prefill.output


def test_prefill_killed_during_a_read_and_restarted_on_its_port(mesh, reference):
    port = mesh.count("prefill", "address").rpartition(":")[2]
    with ThreadPoolExecutor() as pool, mesh.fault("hold"):
        answer = pool.submit(mesh.with_fallback.tokens, PROMPT, 8)
        mesh.await_held_read()
        mesh.prefill.popen.kill()
        assert answer.result() == reference.greedy(PROMPT, 8)
        eventually(lambda: not mesh.is_ready(), timeout_s=5)
        assert mesh.count("decode", "pages_quarantined") == 2
    mesh.start_prefill(port=port)


def test_prefill_frozen_in_a_read_and_thawed_after_the_pool_has_filled_changes_nothing(
    mesh, reference
):
    with ThreadPoolExecutor() as pool, mesh.fault("hold"):
        answer = pool.submit(mesh.with_fallback.tokens, PROMPT, 8)
        mesh.await_held_read()
        mesh.prefill.send(signal.SIGSTOP)
    assert answer.result() == reference.greedy(PROMPT, 8)
    decode = mesh.workers()["decode-0"]
    assert decode["pages_quarantined"] == 2 * mesh.reads_need_the_peer
    # Its prompt fills the pages left, and its answer waits until the read has landed.
    left = decode["pages_total"] - decode["pages_quarantined"]
    other = tiny.prompt_of(left * decode["page_size"] - 8, seed=1)
    with mesh.fault("stuck", len(other)):
        stream = events(mesh.with_fallback.request(other, 8, stream=True))
        first = next(stream)
        assert mesh.count("decode", "pages_in_use") == left
        mesh.prefill.send(signal.SIGCONT)
        eventually(lambda: mesh.count("decode", "pages_quarantined") == 0)
    assert streamed_ids([first, *stream]) == reference.greedy(other, 8)


def test_reads_that_keep_failing_open_a_breaker_which_closes_by_itself(mesh):
    with mesh.fault("down"):
        response = mesh.request(PROMPT, 8, stream=True)
        eventually(lambda: not mesh.is_ready(), timeout_s=5)
        (pairing,) = mesh.count("decode", "pairings")
        assert (pairing["state"], "injected" in pairing["reason"]) == ("suspended", True)
        response.close()


def test_a_draining_prefill_worker_outlives_the_reads_of_its_memory(mesh, reference):
    failed = mesh.count("decode", "handoffs_failed")
    with ThreadPoolExecutor() as pool, mesh.fault("hold"):
        answer = pool.submit(mesh.tokens, PROMPT, 8)
        mesh.await_held_read()
        mesh.prefill.send(signal.SIGTERM)
        eventually(lambda: mesh.count("prefill", "state") == "draining")
        time.sleep(0.5)
        assert mesh.request(PROMPT, 8).status_code == 503
        assert mesh.prefill.popen.poll() is None
    assert answer.result() == reference.greedy(PROMPT, 8)
    assert mesh.prefill.wait() == 0
    assert mesh.count("decode", "handoffs_failed") == failed
    mesh.start_prefill()


@pytest.mark.slow
def test_a_request_that_is_aborted_in_a_transfer_before_prefill_dies_holds_nothing(mesh):
    with mesh.fault("hold"):
        with mesh.connect_and_ask(PROMPT):
            mesh.await_held_read()
        eventually(lambda: mesh.count("decode", "pages_quarantined"))
        mesh.prefill.popen.kill()
        mesh.prefill.wait()
    eventually(lambda: "prefill-0" not in mesh.workers())
    mesh.await_idle()
    mesh.start_prefill()


@pytest.mark.slow
def test_prefill_restarted_again_and_again_during_handshakes_harms_nobody(mesh):
    port = mesh.count("prefill", "address").rpartition(":")[2]
    for _ in range(4):
        mesh.prefill.popen.kill()
        mesh.prefill.wait()
        with mesh.fault("hold"):  # The handshake's test read.
            mesh.start_prefill(port=port)
            mesh.await_held_read()
            mesh.prefill.popen.kill()
            mesh.prefill.wait()
    mesh.start_prefill(port=port)


@pytest.mark.slow
def test_when_decode_dies_in_a_handoff_prefill_lets_go_at_once(mesh):
    with ThreadPoolExecutor() as pool, mesh.fault("hold"):
        response = pool.submit(mesh.request, PROMPT, 8)
        mesh.await_held_read()
        failed = mesh.count("prefill", "handoffs_failed")
        mesh.decode.popen.kill()
        assert response.result().status_code == 503
        mesh.await_idle()
        assert mesh.count("prefill", "handoffs_failed") == failed  # It was no timeout.
    mesh.decode = mesh.worker("decode-0", max_total_tokens=256, **mesh.common)


def test_with_checksums_spoiled_bytes_are_never_decoded_from(model, reference, tmp_path):
    with Faulty(model, tmp_path, "grpc") as mesh:
        mesh.begin(kv_checksum=True, kv_layout="vectorized_5d", page_size=8)
        with mesh.fault("spoil"):
            assert mesh.with_fallback.tokens(PROMPT, 8) == reference.greedy(PROMPT, 8)
        assert "the checksum of tokens 0 to 32 from rank 0 doesn't match" in mesh.decode.output
        assert mesh.count("decode", "fallbacks")["local_prefill"] == 1
        mesh.await_idle()


@pytest.mark.slow
def test_a_worker_whose_pool_is_stuck_in_quarantine_exits_to_be_restarted(model, tmp_path):
    with Faulty(model, tmp_path, "grpc") as mesh:
        mesh.begin(chunk_tokens=256, transfer_timeout_s=1)
        with mesh.fault("hold"):
            assert mesh.request(tiny.prompt_of(200), 8).status_code == 503
            assert mesh.decode.wait() == 1
        assert "transfer_timeout_s" in mesh.decode.output
        assert "hold over half of a pool" in mesh.decode.output
