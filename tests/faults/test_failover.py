"""Failover with two workers of each role: a stream's tokens always equal an undisturbed run's."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import tiny
from tests.support.fault_mesh import FaultyMesh
from tests.support.ports import free_port
from tests.support.processes import Client, events, eventually, streamed_ids

PROMPT = tiny.prompt_of(100, vocab_size=299)
SAMPLED = {"temperature": 1, "seed": 5, "frequency_penalty": 0.5, "repetition_penalty": 1.2}
COUNT = 100
PREFILLS = ["prefill-0", "prefill-1"]
DECODES = ["decode-0", "decode-1"]


class Mesh(FaultyMesh):
    def start_all(self):
        self.bootstrap_process = self.bootstrap(free_port(), lease_s=3)
        self.processes = {}
        self.gateway_process = self.gateway(handover_delay_s=0)
        self.restart_dead_processes()
        self.expected = self.tokens(PROMPT, COUNT, **SAMPLED)

    def restart_dead_processes(self):
        if self.bootstrap_process.popen.poll() is not None:
            self.bootstrap_process = self.bootstrap(self.address.rpartition(":")[2], lease_s=3)
        for name in PREFILLS + DECODES:
            if name not in self.processes or self.processes[name].popen.poll() is not None:
                self.processes[name] = self.worker(
                    name, watchdog_timeout_s=5, **self.worker_options
                )
        for name in DECODES:
            self.await_paired(name, *PREFILLS)

    def add_gateway(self, **settings):
        """Returns a new gateway's process and a client for it. `self` keeps the first gateway."""
        first_url = self.url
        process = self.gateway(**settings)
        client = Client(self.url)
        self.url = first_url
        return process, client

    def start_stream(self, client=None):
        """Starts a stream. Returns a function to finish and check it, and its decode worker."""
        stream = events((client or self).request(PROMPT, COUNT, stream=True, **SAMPLED))
        begun = [next(stream) for _ in range(5)]
        workers = self.workers().items()
        (name,) = (
            name for name, worker in workers if "decode" in name and worker["requests_active"]
        )

        def finish():
            (self.folder / "slow").unlink(missing_ok=True)
            assert streamed_ids([*begun, *stream]) == self.expected

        return finish, self.processes[name]


@pytest.fixture(scope="module")
def running(model, tmp_path_factory):
    with Mesh(model, tmp_path_factory.mktemp("faults"), "grpc") as mesh:
        mesh.start_all()
        yield mesh


@pytest.fixture
def mesh(running):
    running.restart_dead_processes()
    running.post("/flush_cache")
    with running.fault("slow"):
        yield running
    running.thaw()
    running.await_idle()
    assert "Traceback" not in running.gateway_process.output


def failovers(mesh, kind):
    return mesh.metric("pdmesh_failovers_total", kind=kind)


def test_a_frozen_decode_worker_loses_its_stream_and_is_used_again_once_thawed(mesh):
    finish, decode = mesh.start_stream()
    decode.send(signal.SIGSTOP)
    finish()
    decode.send(signal.SIGCONT)
    mesh.gateway_process.expect(r"decode-\d can be reached again")
    mesh.restart_dead_processes()
    before = mesh.workers()
    mesh.tokens_at_once([tiny.prompt_of(40, seed) for seed in range(8)], 20)
    for name in DECODES:
        assert mesh.workers()[name]["kv_bytes_received"] > before[name]["kv_bytes_received"]


def test_a_schema_and_prompt_logprobs_survive_a_brief_freeze_of_every_decode_worker(mesh):
    items = {"type": "array", "items": {"enum": ["fox", "dog"]}, "minItems": 12}
    form = {"type": "json_schema", "json_schema": {"schema": items}}
    options = SAMPLED | {"response_format": form, "ignore_eos": False, "echo": True, "logprobs": 1}

    def by_choice(stream):
        *chunks, end = stream
        assert end is None, end
        return sorted((chunk["choices"][0] for chunk in chunks), key=lambda c: c["index"])

    lost = failovers(mesh, "worker_lost")
    stream = events(mesh.request(PROMPT, COUNT, stream=True, n=2, **options))
    begun = [next(stream) for _ in range(8)]
    for name in DECODES:
        mesh.processes[name].send(signal.SIGSTOP)
    eventually(lambda: not mesh.is_ready(), timeout_s=5)
    (mesh.folder / "slow").unlink()
    for name in DECODES:
        mesh.processes[name].send(signal.SIGCONT)
    found = by_choice([*begun, *stream])
    # There may be more than two, since a retry can go to the other frozen worker.
    assert failovers(mesh, "worker_lost") >= lost + 2
    assert found == by_choice(events(mesh.request(PROMPT, COUNT, stream=True, n=2, **options)))


def test_another_prefill_worker_takes_over_after_the_first_token(mesh):
    before = failovers(mesh, "handoff_failed")
    (mesh.folder / "slow").unlink()
    with mesh.fault("hold"):
        stream = events(mesh.request(PROMPT, COUNT, stream=True, **SAMPLED))
        first = next(stream)
        (mesh.folder / "fail").touch()
    assert streamed_ids([first, *stream]) == mesh.expected
    assert failovers(mesh, "handoff_failed") == before + 1
    stages = mesh.get("/requests").json()["requests"][0]["stages"]
    assert {stage["worker"] for stage in stages if stage["name"] == "prefill"} == set(PREFILLS)


def test_a_long_model_step_causes_no_failover(mesh):
    (mesh.folder / "slow").unlink()
    before = mesh.metric("pdmesh_failovers_total")
    with mesh.fault("busy"):
        assert mesh.tokens(PROMPT, COUNT, **SAMPLED) == mesh.expected
    assert mesh.metric("pdmesh_failovers_total") == before


def test_a_bootstrap_frozen_for_longer_than_the_leases_removes_no_worker(mesh):
    (mesh.folder / "slow").unlink()
    before = mesh.metric("pdmesh_failovers_total")
    for number, lasts_s in ((signal.SIGSTOP, 3.5), (signal.SIGCONT, 1.5)):
        mesh.bootstrap_process.send(number)
        deadline = time.monotonic() + lasts_s
        while time.monotonic() < deadline:
            assert mesh.tokens(PROMPT, 3, **SAMPLED) == mesh.expected[:3]
    assert mesh.metric("pdmesh_failovers_total") == before


def test_gateways_run_side_by_side_and_one_that_drains_finishes_its_streams(mesh):
    gateway, second = mesh.add_gateway()
    eventually(second.is_ready)
    finish, _ = mesh.start_stream(second)
    gateway.send(signal.SIGTERM)
    eventually(lambda: not second.is_ready())
    assert second.request(PROMPT, 1).status_code == 503
    assert mesh.tokens(PROMPT, 3, **SAMPLED) == mesh.expected[:3]
    finish()
    assert gateway.wait() == 0


def test_a_gateway_past_its_drain_timeout_ends_its_streams_with_an_error(mesh):
    gateway, second = mesh.add_gateway(drain_timeout_s=0.2)
    eventually(second.is_ready)
    stream = second.request(PROMPT, 1000, stream=True)
    gateway.send(signal.SIGTERM)
    assert "drain_timeout_s" in list(events(stream))[-1]["error"]["message"]
    assert gateway.wait() == 0


def test_a_draining_decode_worker_hands_its_stream_over_or_else_finishes_it(mesh):
    finish, first = mesh.start_stream()
    first.send(signal.SIGTERM)
    assert first.wait() == 0
    assert failovers(mesh, "handed_over") == 1
    finish()

    with mesh.fault("slow"):
        finish, last = mesh.start_stream()
        last.send(signal.SIGTERM)
        eventually(lambda: not mesh.is_ready(), timeout_s=5)
        time.sleep(0.5)
        finish()
    assert last.wait() == 0


def test_with_the_bootstrap_down_a_stream_fails_over_until_no_decode_worker_is_left(mesh):
    mesh.bootstrap_process.popen.kill()
    finish, first = mesh.start_stream()
    first.popen.kill()
    finish()
    with mesh.fault("slow"):
        stream = events(mesh.request(PROMPT, COUNT, stream=True))
        next(stream)
        for name in DECODES:
            mesh.processes[name].popen.kill()
        eventually(lambda: not mesh.is_ready(), timeout_s=5)
        mesh.bootstrap_process = mesh.bootstrap(mesh.address.rpartition(":")[2], lease_s=3)
        error = list(stream)[-1]["error"]
    assert (error["code"], error["message"]) == ("unavailable", "no decode worker is available")
    eventually(lambda: set(mesh.workers()) == set(PREFILLS))


@pytest.mark.slow
def test_a_worker_with_a_stuck_step_exits_and_its_stream_fails_over(mesh):
    finish, decode = mesh.start_stream()
    with mesh.fault("stuck"):
        decode.expect("watchdog_timeout_s")
    assert decode.wait() == 1
    assert "faulty.py" in decode.output  # The worker printed the stuck step's stack.
    finish()


@pytest.mark.slow
def test_a_worker_that_answers_only_pings_loses_its_stream_and_then_exits(mesh):
    finish, decode = mesh.start_stream()
    with mesh.fault("busy", 170):
        eventually(lambda: not (mesh.folder / "busy").exists())
    finish()
    assert decode.popen.poll() is None
    assert decode.wait() == 1
    assert "Timeout (" in decode.output


@pytest.mark.slow
def test_a_worker_past_its_drain_timeout_exits_with_requests_unfinished(mesh):
    for name in DECODES:
        mesh.processes[name].popen.kill()
        mesh.processes[name].wait()
    mesh.processes["decode-0"] = mesh.worker("decode-0", drain_timeout_s=0.2, **mesh.worker_options)
    mesh.await_paired("decode-0", *PREFILLS)
    stream = mesh.request(PROMPT, 1000, stream=True)
    mesh.processes["decode-0"].send(signal.SIGTERM)
    assert mesh.processes["decode-0"].wait() == 0
    assert "leaving 1 requests unfinished" in mesh.processes["decode-0"].output
    assert list(events(stream))[-1]["error"]["code"] == "unavailable"


@pytest.mark.slow
def test_a_request_that_crashes_workers_stops_at_max_retries(mesh):
    with mesh.fault("poison"):
        _, strict = mesh.add_gateway(max_retries=1, local_prefill="fallback")
        eventually(strict.is_ready)
        time.sleep(0.5)
        response = strict.request([5, 299], 8)
    assert response.status_code == 503
    assert "max_retries" in response.text
    survivors = [process for process in mesh.processes.values() if process.popen.poll() is None]
    assert len(survivors) == 2
    assert mesh.tokens(PROMPT, 3, **SAMPLED) == mesh.expected[:3]


@pytest.mark.slow
def test_a_rollout_of_new_weights_fails_no_request_and_mixes_no_revisions(mesh, tmp_path):
    new = tiny.save_model(tmp_path, seed=1)
    old_and_new = [tiny.Reference(folder).greedy(PROMPT, 40) for folder in (mesh.model, new)]
    answers = []
    is_rolling = True

    def ask():
        while is_rolling:
            answers.append(streamed_ids(mesh.request(PROMPT, 40, stream=True)))

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(ask) for _ in range(4)]
        started = []
        try:
            for index in (0, 1):
                for role in ("prefill", "decode"):
                    name = f"{role}-new{index}"
                    started.append(
                        mesh.worker(name, model=new, revision="2", **mesh.worker_options)
                    )
                mesh.await_paired(name, *(f"prefill-new{i}" for i in range(index + 1)))
                for role in ("decode", "prefill"):
                    mesh.processes[f"{role}-{index}"].send(signal.SIGTERM)
                    assert mesh.processes[f"{role}-{index}"].wait() == 0
        finally:
            is_rolling = False
    for client in clients:
        client.result()
    assert {old_and_new.index(answer) for answer in answers} == {0, 1}
    for process in started:
        process.send(signal.SIGTERM)
        assert process.wait() == 0
