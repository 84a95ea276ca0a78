"""The handoff faults that a mesh must survive in the same way on every engine."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import tiny
from tests.support.processes import eventually, streamed_ids

PROMPT = tiny.prompt_of(100)


class HandoffFaults:
    """A module that subclasses this supplies a `FaultyMesh` as its `mesh` fixture."""

    def test_a_failed_read_is_retried_and_never_enters_the_prefix_cache(self, mesh, reference):
        failed = mesh.worker_field("decode", "handoffs_failed")
        cached = mesh.worker_field("decode", "prompt_tokens_cached")
        with mesh.fault("fail"):
            assert mesh.tokens(PROMPT, 8) == reference.greedy(PROMPT, 8)
        assert mesh.worker_field("decode", "handoffs_failed") == failed + 1
        assert mesh.worker_field("decode", "prompt_tokens_cached") == cached

    def test_chunks_are_transferred_while_later_chunks_are_computed(self, mesh):
        before = mesh.worker_field("decode", "kv_bytes_received")
        with mesh.fault("stuck", 128), mesh.connect_and_ask(tiny.prompt_of(200), max_tokens=2):
            eventually(lambda: mesh.worker_field("decode", "kv_bytes_received") > before)
            assert mesh.worker_field("prefill", "prompt_tokens_pending") >= 200 - 128

    def test_the_pages_of_an_abandoned_read_are_quarantined_until_it_lands(self, mesh, reference):
        other = tiny.prompt_of(mesh.pool_tokens - 16)
        with ThreadPoolExecutor() as pool, mesh.fault("hold"):
            with mesh.connect_and_ask(PROMPT, max_tokens=50):
                mesh.await_held_read()
            eventually(mesh.has_held_reads_in_quarantine)
            # This request needs the whole pool, and so must wait for the read to land.
            answer = pool.submit(mesh.tokens, other, 10)
            eventually(lambda: mesh.worker_field("decode", "requests_waiting") == 1)
            time.sleep(0.5)
            assert mesh.worker_field("decode", "requests_waiting") == 1
            assert mesh.worker_field("decode", "pages_in_use") == 0
        assert answer.result() == reference.greedy(other, 10)

    def test_kv_read_after_the_prefill_hold_timeout_is_never_used(self, mesh, reference):
        with mesh.fault("spoil"):
            with mesh.fault("hold"):
                stream = mesh.request(PROMPT, 8, stream=True)
                eventually(lambda: "hold_timeout_s" in mesh.prefill.output)
                eventually(lambda: mesh.worker_field("decode", "pages_quarantined"))
                eventually(lambda: mesh.worker_field("prefill", "pages_in_use") == 0)
            # The late read lands spoiled. The retry waits for a test read, which passes only later.
            eventually(lambda: mesh.worker_field("decode", "pages_quarantined") == 0)
        assert streamed_ids(stream) == reference.greedy(PROMPT, 8)

    def test_a_draining_prefill_worker_outlives_the_reads_of_its_memory(self, mesh, reference):
        failed = mesh.worker_field("decode", "handoffs_failed")
        with ThreadPoolExecutor() as pool, mesh.fault("hold"):
            answer = pool.submit(mesh.tokens, PROMPT, 8)
            mesh.await_held_read()
            mesh.prefill.send(signal.SIGTERM)
            eventually(lambda: mesh.worker_field("prefill", "state") == "draining")
            time.sleep(0.5)
            assert mesh.request(PROMPT, 8).status_code == 503
            assert mesh.prefill.popen.poll() is None
        assert answer.result() == reference.greedy(PROMPT, 8)
        assert mesh.prefill.wait() == 0
        assert mesh.worker_field("decode", "handoffs_failed") == failed
        mesh.start_prefill()

    @pytest.mark.slow
    def test_an_abort_during_a_transfer_and_then_a_prefill_death_leak_no_page(self, mesh):
        with mesh.fault("hold"):
            with mesh.connect_and_ask(PROMPT, max_tokens=50):
                mesh.await_held_read()
            eventually(lambda: mesh.worker_field("decode", "pages_quarantined"))
            mesh.prefill.popen.kill()
            mesh.prefill.wait()
            eventually(lambda: not mesh.is_ready(), timeout_s=5)
        eventually(lambda: "prefill-0" not in mesh.workers())
        mesh.await_idle()
        mesh.start_prefill()

    @pytest.mark.slow
    def test_repeated_prefill_restarts_during_handshakes_leave_the_mesh_healthy(self, mesh):
        port = mesh.worker_field("prefill", "address").rpartition(":")[2]
        for _ in range(mesh.num_restarts):
            mesh.prefill.popen.kill()
            mesh.prefill.wait()
            with mesh.fault("hold"):  # This holds the handshake's test read.
                mesh.start_prefill(port=port)
                mesh.await_held_read()
                mesh.prefill.popen.kill()
                mesh.prefill.wait()
        mesh.start_prefill(port=port)
