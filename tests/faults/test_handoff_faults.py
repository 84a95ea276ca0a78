"""After each fault the answers equal an undisturbed run's, and the pools are at baseline."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

from tests.support import tiny
from tests.support.needs import DISTINCT_TRANSPORTS, need_transport
from tests.support.processes import FAULTY, Cluster, events, eventually, streamed_ids

PROMPT = tiny.prompt_of(100)


class Faulty(Cluster):
    def __init__(self, model, folder, transport):
        super().__init__(model)
        self.folder = folder
        self.common = {"program": FAULTY, "env": {"FAULTS": str(folder)}, "transport": transport}

    def begin(self, chunk_tokens=32, **decode):
        self.bootstrap()
        self.gateway()
        self.start_prefill(chunk_tokens)
        self.decode = self.worker("decode-0", max_total_tokens=256, **self.common, **decode)
        self.await_paired("decode-0", "prefill-0")

    def start_prefill(self, chunk_tokens=32, **settings):
        limits = {
            "max_total_tokens": 256,
            "chunked_prefill_size": chunk_tokens,
            "hold_timeout_s": 3,
        }
        self.prefill = self.worker("prefill-0", **limits, **self.common, **settings)

    @contextmanager
    def fault(self, name):
        (self.folder / "holding").unlink(missing_ok=True)
        (self.folder / name).touch()
        try:
            yield
        finally:
            (self.folder / name).unlink(missing_ok=True)

    def await_held_read(self):
        eventually((self.folder / "holding").exists, "a read to start")

    def count(self, worker, name):
        return self.workers()[f"{worker}-0"][name]

    def connect_and_ask(self, prompt, **options):
        """A raw connection, so that the test can hang up before any reply."""
        body = json.dumps({"prompt": prompt, "max_tokens": 150, "ignore_eos": True, **options})
        connection = socket.create_connection(("127.0.0.1", urlsplit(self.url).port))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        return connection


@pytest.fixture(scope="module", params=[*DISTINCT_TRANSPORTS, "grpc-staged"])
def running(request, model, tmp_path_factory):
    transport, _, staged = request.param.partition("-")
    need_transport(transport)
    with Faulty(model, tmp_path_factory.mktemp("faults"), transport) as mesh:
        mesh.begin(kv_layout="hnd" if staged else "nhd")
        yield mesh


@pytest.fixture
def mesh(running, reference):
    running.post("/flush_cache")
    yield running
    running.await_idle()
    prompts = [tiny.prompt_of(40, seed) for seed in range(10)]
    assert running.tokens_at_once(prompts, 8) == [reference.greedy(p, 8) for p in prompts]
    assert running.count("decode", "prompt_tokens_computed") == 0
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
    with mesh.fault("slow"), mesh.connect_and_ask(tiny.prompt_of(250), max_tokens=2):
        now = eventually(lambda: (now := progress())[0] > received and now)
    assert now[1] < computed + 250


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_during_prefill_stops_both_sides(mesh, stream):
    computed = mesh.count("prefill", "prompt_tokens_computed")
    with mesh.fault("slow"):
        with mesh.connect_and_ask(tiny.prompt_of(250), max_tokens=6, stream=stream):
            eventually(lambda: mesh.count("prefill", "pages_in_use"))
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


def test_prefill_killed_during_a_read_and_restarted_on_its_port(mesh):
    port = mesh.count("prefill", "address").rpartition(":")[2]
    with ThreadPoolExecutor() as pool, mesh.fault("hold"):
        response = pool.submit(mesh.request, PROMPT, 8)
        mesh.await_held_read()
        mesh.prefill.popen.kill()
        assert response.result().status_code == 503
        eventually(lambda: not mesh.is_ready(), timeout_s=5)
        assert mesh.count("decode", "pages_quarantined") == 2
    mesh.start_prefill(port=port)
    mesh.await_paired("decode-0", "prefill-0")


def test_another_prefill_worker_takes_over_after_the_first_token(model, tmp_path):
    with Faulty(model, tmp_path, "grpc") as mesh:
        mesh.begin()
        mesh.worker("prefill-1")
        mesh.await_paired("decode-0", "prefill-0", "prefill-1")
        sampled = {"temperature": 1, "seed": 5}
        expected = mesh.tokens(PROMPT, 12, **sampled)
        mesh.post("/flush_cache")
        with mesh.fault("hold"):
            stream = events(mesh.request(PROMPT, 12, stream=True, **sampled))
            first = next(stream)
            (tmp_path / "fail").touch()
        chunks = [first, *stream][:-1]
        assert [chunk["choices"][0]["token_ids"][0] for chunk in chunks] == expected
        assert mesh.count("decode", "handoffs_failed") == 1

        with mesh.fault("slow"):
            stream = events(mesh.request(PROMPT, 100, stream=True))
            next(stream)
            mesh.decode.popen.kill()
            assert list(stream)[-1]["error"]["message"] == "no decode worker is available"
        mesh.await_idle()


def test_with_checksums_spoiled_bytes_are_never_decoded_from(model, reference, tmp_path):
    with Faulty(model, tmp_path, "grpc") as mesh:
        mesh.begin(kv_checksum=True, kv_layout="vectorized_5d", page_size=8)
        mesh.gateway(local_prefill="fallback")
        mesh.await_paired("decode-0", "prefill-0")
        with mesh.fault("spoil"):
            assert mesh.tokens(PROMPT, 8) == reference.greedy(PROMPT, 8)
        assert "the checksum of tokens 0 to 32 from rank 0 doesn't match" in mesh.decode.output
        assert mesh.count("decode", "fallbacks")["local_prefill"] == 1
        mesh.await_idle()


def test_a_worker_whose_pool_is_stuck_in_quarantine_exits_to_be_restarted(model, tmp_path):
    with Faulty(model, tmp_path, "grpc") as mesh:
        mesh.begin(chunk_tokens=256, transfer_timeout_s=1)
        with mesh.fault("hold"):
            assert mesh.request(tiny.prompt_of(200), 8).status_code == 503
            assert mesh.decode.wait() == 1
        assert "transfer_timeout_s" in mesh.decode.output
        assert "hold over half of a pool" in mesh.decode.output
