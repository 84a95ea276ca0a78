"""What `/mesh` and `/history` say of unused, lost and switched workers, which are only records."""

import asyncio

import pytest
from pdmesh.gateway.http.mesh_report import _lost_workers
from pdmesh.gateway.http.unused_workers import explain_unused
from pdmesh.gateway.served_model import ServedModel
from pdmesh.gateway.serving import Serving
from pdmesh.gateway.telemetry import history

from pdmesh.config.settings import GatewaySettings
from pdmesh.membership.registry import RemoteWorker
from pdmesh.rpc.credentials import ClusterCredentials
from pdmesh.tasks import until
from pdmesh.v1 import worker_pb2 as pb

REFUSAL = {"field": "fingerprint.weights", "remedy": "give both the same --model"}


class Gateway:
    def __init__(self, model, **settings):
        served = ServedModel(GatewaySettings(model="m", **settings), model)
        self.router = served.router
        self.serving = Serving([served])

    def join(self, incarnation, state=pb.WORKER_STATE_READY, pairings=(), **info):
        """An incarnation is its worker's id and any primes. An id that begins with d decodes."""
        defaults = {
            "id": incarnation.rstrip("'"),
            "incarnation": incarnation,
            "role": pb.ROLE_DECODE if incarnation[0] == "d" else pb.ROLE_PREFILL,
            "served_model_name": "m",
        }
        record = pb.WorkerRecord(
            info=defaults | info, status={"state": state, "pairings": pairings}
        )
        remote = RemoteWorker(record, ClusterCredentials())
        remote.is_reachable = True
        self.serving.on_worker(incarnation, remote)
        return remote

    def leave(self, incarnation, **status):
        remote = self.router.workers[incarnation].remote
        remote.record.status.MergeFrom(pb.WorkerStatus(**status))
        self.serving.on_worker(incarnation, remote)
        self.serving.on_worker(incarnation, None)

    def pair(self):
        self.join("p")
        return self.join("d", pairings=[{"prefill_incarnation": "p", "transport": "grpc"}])

    def unused(self):
        return explain_unused(self.serving.models)

    def events(self):
        return [f"{event.worker} {event.kind}" for event in self.serving.worker_events.recent]


@pytest.fixture
def gateway(model):
    return Gateway(model)


@pytest.mark.parametrize(
    ("worker", "fields", "reason"),
    [
        ("dx", {"served_model_name": "n"}, "it serves n, and this gateway serves m"),
        ("px", {"fingerprint": {"tokenizer": "other"}}, "it has tokenizer other, not"),
        ("px", {"revision": "v2"}, "no decode worker serves m with revision v2"),
        ("dx", {"revision": "v2"}, "paired decode workers go first, and no prefill worker serves"),
        ("dx", {"transports": ["fake"]}, "its transport is fake"),
        (
            "dx",
            {"pairings": [{"prefill_incarnation": "p", "mismatches": [REFUSAL]}]},
            "can pair with no prefill worker: they differ in fingerprint.weights; give both",
        ),
    ],
)
def test_only_the_worker_that_gets_no_requests_is_unused(gateway, worker, fields, reason):
    gateway.pair()
    gateway.join(worker, **fields)
    assert list(gateway.unused()) == [worker]
    assert reason in gateway.unused()[worker]


@pytest.mark.parametrize(("local_prefill", "unused"), [("fallback", []), ("never", ["d"])])
def test_a_lone_decode_worker_is_used_if_it_may_compute_prompts(model, local_prefill, unused):
    gateway = Gateway(model, local_prefill=local_prefill)
    gateway.join("d")
    assert list(gateway.unused()) == unused


def test_a_worker_that_may_be_about_to_pair_is_not_unused(gateway):
    gateway.join("p")
    gateway.join("d", pb.WORKER_STATE_STARTING)
    assert gateway.unused() == {}
    gateway.leave("d")
    assert list(gateway.unused()) == ["p"]
    gateway.join("d'", pairings=[{"prefill_incarnation": "p"}])
    assert gateway.unused() == {}


def test_a_worker_is_lost_unless_it_drained_and_a_failed_start_is_no_return(gateway):
    gateway.pair()
    gateway.leave("p", state=pb.WORKER_STATE_DRAINING)
    gateway.leave("d")
    gateway.join("d'", pb.WORKER_STATE_STARTING)
    gateway.leave("d'")
    assert [event.worker for event in gateway.serving.worker_events.lost()] == ["d"]
    gateway.join("d''")
    gateway.join("p'")
    assert gateway.events()[2:] == ["p left", "d lost", "d returned", "p joined"]
    assert gateway.serving.worker_events.lost() == []


@pytest.mark.parametrize("old_one_goes_first", [True, False])
def test_a_switch_is_one_event_with_its_reason(gateway, old_one_goes_first):
    switching = {"state": pb.WORKER_STATE_DRAINING, "next_role": pb.ROLE_PREFILL}
    gateway.join("d").record.status.MergeFrom(pb.WorkerStatus(**switching))
    if old_one_goes_first:
        gateway.leave("d")
    gateway.join("d'", role=pb.ROLE_PREFILL, switch_reason="TTFT is high.")
    if not old_one_goes_first:
        gateway.leave("d")
    assert gateway.events() == ["d joined", "d switched"]
    switch = gateway.serving.worker_events.recent[-1]
    assert (switch.role, switch.reason) == ("prefill", "TTFT is high.")


def test_a_lost_worker_is_listed_until_another_takes_its_place(gateway):
    gateway.join("d")
    gateway.leave("d")
    lost = gateway.serving.worker_events.lost()
    for num_ready, listed in [(0, ["d"]), (1, [])]:
        models = [{"name": "m", "roles": {"decode": {"ready": num_ready, "expected": 1}}}]
        assert [worker["id"] for worker in _lost_workers(lost, models, [])] == listed


def test_a_point_has_exact_quantiles_and_a_long_step_is_spread_over_its_intervals(gateway):
    remote = gateway.join("d")
    tokens = gateway.serving.metrics.tokens.by_model["m"]
    model = history.ModelHistory(gateway.router, tokens)
    remote.busy_s = 100
    model.on_worker("d", remote)
    assert not model.sample(2)
    remote.busy_s = 103
    for ms in range(1, 201):
        tokens.observe_itl(ms / 1000)
    assert [model.sample(2) for _ in range(3)] == [True, True, False]
    first, second = model.points
    assert (first.itl, first.ttft, second.itl) == (history.Latency(0.1, 0.198), None, None)
    assert (first.decode.busy, second.decode.busy, first.prefill.busy) == (1, 0.5, None)


async def test_the_history_sleeps_while_the_gateway_is_idle(gateway, monkeypatch):
    monkeypatch.setattr(history, "INTERVAL_S", 0.001)
    samples = []
    sample = history.ModelHistory.sample
    monkeypatch.setattr(
        history.ModelHistory, "sample", lambda *given: samples.append(sample(*given))
    )

    async def work_and_rest():
        await asyncio.sleep(0.05)
        assert samples == []
        gateway.join("d")
        await asyncio.sleep(0.1)
        assert samples == [False]

    await until(work_and_rest(), gateway.serving.history.run())
