"""Faults between two vLLM workers. After each, answers are undisturbed and no block leaks."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import tiny
from tests.support.fault_mesh import FaultyMesh
from tests.support.handoff_faults import PROMPT, HandoffFaults
from tests.support.needs import quick
from tests.support.ports import free_port
from tests.support.processes import events, eventually, streamed_ids
from tests.vllm.support import await_ready, faulty_vllm

NUM_BLOCKS = 7
POOL_TOKENS = 32 * NUM_BLOCKS


class Mesh(FaultyMesh):
    pool_tokens = POOL_TOKENS
    pages_quarantined_by_a_read = 4  # vLLM withholds all of the prompt's blocks.
    num_restarts = 1

    def start_all(self):
        self.bootstrap(lease_s=120)
        self.start_gateways()
        self.decode = self.start_vllm("decode-0", max_total_tokens=POOL_TOKENS)
        self.start_prefill()
        await_ready(self.decode)
        self.await_paired("decode-0", "prefill-0")

    def start_vllm(self, name, **settings):
        transport = self.worker_options["transport"]
        return self.worker(name, **faulty_vllm(self.folder, transport=transport, **settings))

    def start_prefill(self, port=None):
        limits = {"max_total_tokens": 256, "chunked_prefill_size": 32, "max_running_requests": 2}
        port = port or free_port()
        self.prefill = self.start_vllm("prefill-0", port=port, hold_timeout_s=3, **limits)
        await_ready(self.prefill)


@pytest.fixture(scope="module", params=quick(["mooncake_tcp", "nixl", "grpc"], "mooncake_tcp"))
def running(request, model, tmp_path_factory):
    with Mesh(model, tmp_path_factory.mktemp("faults"), request.param) as mesh:
        mesh.start_all()
        yield mesh


@pytest.fixture
def mesh(running, reference):
    running.post("/flush_cache")
    yield running
    running.recover()
    # This takes every block of the decode worker, and finds any spoiled one in its prefix cache.
    whole_pool = PROMPT + tiny.prompt_of(POOL_TOKENS - len(PROMPT) - 8)
    assert running.tokens(whole_pool, 8) == reference.greedy(whole_pool, 8)
    assert "Traceback" not in running.decode.output + running.prefill.output


class TestVllm(HandoffFaults):
    """Runs the cases that all engines share."""


def test_fifty_prompts_through_two_slots_each_get_their_own_tokens(mesh, reference):
    prompts = [tiny.prompt_of(9, seed) for seed in range(50)]
    assert mesh.tokens_at_once(prompts, 3) == [reference.greedy(prompt, 3) for prompt in prompts]


def test_prompts_that_fill_the_pool_to_the_last_token_do_not_deadlock(mesh, reference):
    prompts = [tiny.prompt_of(4 * 32), tiny.prompt_of(3 * 32)]
    assert mesh.tokens_at_once(prompts, 20) == [reference.greedy(p, 20) for p in prompts]


def test_preempted_requests_go_back_through_prefill_and_keep_their_tokens(mesh, reference):
    prompts = [tiny.prompt_of(20, seed) for seed in range(5)]
    retracted = mesh.worker_field("decode", "requests_retracted")
    computed = mesh.worker_field("decode", "prompt_tokens_computed")
    assert mesh.tokens_at_once(prompts, 100) == [reference.greedy(p, 100) for p in prompts]
    assert mesh.worker_field("decode", "requests_retracted") > retracted
    assert mesh.worker_field("decode", "prompt_tokens_computed") == computed


def test_clients_that_leave_at_any_moment_leak_no_block(mesh):
    def ask_and_leave(index):
        with mesh.connect_and_ask(tiny.prompt_of(20 + index, index)):
            time.sleep(index % 15 * 0.002 * (1 + index % 7) ** 2)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(ask_and_leave, range(50)))
    mesh.await_idle()


def test_a_disconnect_aborts_the_request_in_vllm(mesh):
    with mesh.fault("slow"):
        with mesh.connect_and_ask([5], max_tokens=200):
            eventually(lambda: mesh.worker_field("decode", "pages_in_use"))
        # If it were left to finish, the request would take 10 s.
        eventually(lambda: mesh.worker_field("decode", "pages_in_use") == 0, timeout_s=4)


def test_an_answer_ends_at_its_limit_or_its_stop_token_whichever_token_that_is(mesh, reference):
    expected = reference.greedy(PROMPT, 3)
    assert len(set(expected)) == 3
    for count in (1, 2, 3):
        assert streamed_ids(mesh.request(PROMPT, count, stream=True)) == expected[:count]
        (choice,) = mesh.request(PROMPT, 9, stop_token_ids=[expected[count - 1]]).json()["choices"]
        assert (choice["token_ids"], choice["finish_reason"]) == (expected[:count], "stop")
    longest = tiny.prompt_of(POOL_TOKENS - 1)
    assert mesh.tokens(longest, 1) == reference.greedy(longest, 1)


def test_each_choice_of_a_request_has_its_own_handoff(mesh):
    choices = mesh.request(PROMPT, 12, n=3, seed=7, temperature=1.5).json()["choices"]
    alone = [mesh.tokens(PROMPT, 12, seed=7 + index, temperature=1.5) for index in range(3)]
    assert [choice["token_ids"] for choice in choices] == alone
    assert len(set(map(tuple, alone))) == 3


def test_a_schema_holds_across_the_handoff(mesh):
    items = {"type": "array", "items": {"enum": ["fox", "dog"]}, "minItems": 8, "maxItems": 8}
    form = {"type": "json_schema", "json_schema": {"name": "animals", "schema": items}}
    options = {"response_format": form, "temperature": 2, "ignore_eos": False}
    for seed in range(3):
        *chunks, _ = events(
            mesh.request(tiny.prompt_of(40), 150, stream=True, seed=seed, **options)
        )
        answer = json.loads("".join(chunk["choices"][0]["text"] for chunk in chunks))
        assert len(answer) == 8
        assert set(answer) <= {"fox", "dog"}


def test_vllm_computes_the_prompt_itself_while_the_prefill_worker_is_frozen(mesh, reference):
    computed = mesh.worker_field("decode", "prompt_tokens_computed")
    short = PROMPT[:70]
    with ThreadPoolExecutor() as pool, mesh.fault("hold"):
        answer = pool.submit(mesh.with_fallback.tokens, short, 8)
        mesh.await_held_read()
        mesh.prefill.send(signal.SIGSTOP)
        assert answer.result() == reference.greedy(short, 8)
    assert mesh.worker_field("decode", "prompt_tokens_computed") >= computed + len(short)


@pytest.mark.slow
def test_a_worker_exits_when_vllms_engine_core_dies_and_prefill_frees_its_blocks(mesh):
    with ThreadPoolExecutor() as pool, mesh.fault("hold"):
        response = pool.submit(mesh.request, PROMPT, 8)
        mesh.await_held_read()
        children = psutil.Process(mesh.decode.popen.pid).children()
        max(children, key=lambda child: child.memory_info().rss).kill()
        assert response.result().status_code == 503
        assert mesh.decode.wait() == 1
        mesh.await_idle()
    assert "died, so the whole worker stops" in mesh.decode.output
    mesh.decode = mesh.start_vllm("decode-0", max_total_tokens=POOL_TOKENS)
    await_ready(mesh.decode)
