"""The simulated mesh, on costs from which each expected time follows by hand."""

import asyncio

import pytest

from pdmesh.bench.traces import PlannedRequest
from pdmesh.errors import Code
from pdmesh.kv.geometry import CacheGroup, GroupKind, KvDtype
from pdmesh.simulator.costs import Line, ServingCosts
from pdmesh.simulator.mesh import REJOIN_S
from pdmesh.simulator.replay import replay
from pdmesh.worker.lifecycle import DRAIN_NOTICE_S
from tests.support.round_costs import TOKEN_BYTES, deploy, round_costs, step_s

approx = pytest.approx

SWITCH_S = DRAIN_NOTICE_S + REJOIN_S
OWN_CORES = "workers.borrow_cores=false"


def timings(deployment, *requests):
    answers = replay(deployment, [PlannedRequest(*request) for request in requests])
    assert [answer.error for answer in answers] == [None] * len(requests)
    return [answer.timing for answer in answers]


def test_a_lone_request_takes_its_chunks_its_read_and_a_step_for_each_token(tmp_path):
    costs = round_costs(
        latency=Line(fixed_s=0.003, each_s=0),
        handoff_s=0.002,
        read=Line(fixed_s=0, each_s=1e-7),
    )
    (timing,) = timings(deploy(tmp_path, OWN_CORES, costs=costs), (5, 320, 4))
    assert timing.sent_at == approx(5)
    assert timing.ttft_s == approx(0.003 + 0.002 + step_s(256) + step_s(64))
    # The first chunk was read while the second was computed.
    last_read_s = 64 * TOKEN_BYTES * 1e-7
    assert timing.itls_s == approx([last_read_s + step_s(1), step_s(1), step_s(1)])


def test_a_handoff_reads_only_a_window_and_reads_a_state_at_its_end(tmp_path):
    groups = (
        CacheGroup(2, 1, 64, 64, window=16),
        CacheGroup(1, 1, 4096, 0, kind=GroupKind.STATE, dtype=KvDtype.FLOAT32),
    )
    costs = round_costs(groups=groups, read=Line(fixed_s=0, each_s=1e-6))
    (timing,) = timings(deploy(tmp_path, OWN_CORES, costs=costs), (0, 160, 2))
    assert timing.itls_s == approx([(16 * TOKEN_BYTES + 4096 * 4) * 1e-6 + step_s(1)])


def test_a_step_runs_on_borrowed_cores_only_while_the_lender_is_idle(tmp_path):
    lone, stream, prompt = timings(deploy(tmp_path), (0, 100, 3), (10, 10, 200), (10.5, 200, 1))
    assert lone.ttft_s == approx(step_s(100) / 2)
    assert lone.itls_s == approx([step_s(1) / 2] * 2)
    assert prompt.ttft_s == approx(step_s(200))
    assert (min(stream.itls_s), max(stream.itls_s)) == approx((step_s(1) / 2, step_s(1)))


def test_a_step_speeds_up_midway_when_its_lender_falls_idle(tmp_path):
    short, long = timings(deploy(tmp_path, prefill=0, decode=2), (0, 40, 1), (0, 240, 1))
    assert short.ttft_s == approx(step_s(40))
    assert long.ttft_s == approx(step_s(40) + (step_s(240) - step_s(40)) / 2)


@pytest.mark.parametrize(("decode", "slowdown"), [(2, 1.5), (3, 1)])
def test_decoding_workers_slow_each_other_only_on_one_machine(tmp_path, decode, slowdown):
    deployment = deploy(tmp_path, prefill=0, decode=decode, costs=round_costs(beside_decode=1.5))
    first, _ = timings(deployment, (0, 1, 10), (0, 1, 10))
    assert first.itls_s[5] == approx(slowdown * step_s(1))


@pytest.mark.parametrize(
    ("overrides", "itl_s"), [((), step_s(1) / 2 + 0.001), ((OWN_CORES,), step_s(1))]
)
def test_the_gateway_takes_time_from_workers_only_if_no_core_is_free(tmp_path, overrides, itl_s):
    costs = round_costs(front_end=ServingCosts(request_s=0, step=Line(fixed_s=0.002, each_s=0)))
    (timing,) = timings(deploy(tmp_path, *overrides, costs=costs), (0, 8, 5))
    assert timing.itls_s == approx([itl_s] * 4)


def test_the_router_sends_a_prompt_to_the_worker_that_has_its_prefix(tmp_path):
    requests = [(0, 528, 1, [1]), (1, 528, 1, [2]), (2, 528, 1, [2]), (3, 528, 1, [1])]
    ttfts_s = {
        policy: timings(deploy(tmp_path, f"gateway.routing_policy={policy}", prefill=2), *requests)[
            2
        ].ttft_s
        for policy in ("cache_aware", "round_robin")
    }
    assert ttfts_s == approx(
        {"cache_aware": step_s(16), "round_robin": 2 * step_s(256) + step_s(16)}
    )


def test_an_aggregated_worker_paces_a_prompt_to_its_target_itl(tmp_path):
    deployment = deploy(tmp_path, "decode.target_gap_ms=50", "decode.num_threads=1", prefill=0)
    stream, prompt = timings(deployment, (0, 200, 300), (1, 1000, 1))
    assert 0.03 < max(stream.itls_s) <= 0.05
    assert prompt.ttft_s > 1.3


def test_local_prefill_auto_spares_a_short_prompt_its_handoff(tmp_path):
    costs = round_costs(handoff_s=0.5)
    deployment = deploy(tmp_path, OWN_CORES, "gateway.local_prefill=auto", costs=costs)
    short, long = timings(deployment, (0, 20, 2), (5, 200, 2))
    assert (short.ttft_s, long.ttft_s) == approx((step_s(20), 0.5 + step_s(200)))


def test_holding_the_first_token_moves_the_read_from_the_itl_to_the_ttft(tmp_path):
    costs = round_costs(read=Line(fixed_s=0.2, each_s=0))
    plain, held = (
        timings(deploy(tmp_path, OWN_CORES, setting, costs=costs), (0, 8, 200), (1, 8, 3))[1]
        for setting in ("decode.hold_first_token=false", "decode.hold_first_token=true")
    )
    assert plain.itls_s[0] > 0.2 > plain.ttft_s
    assert held.ttft_s > 0.2 > held.itls_s[0]


def test_retracted_requests_come_back_and_finish(tmp_path):
    meshes = []

    async def keep(mesh):
        meshes.append(mesh)

    deployment = deploy(tmp_path, "decode.max_total_tokens=1024")
    answers = replay(deployment, [PlannedRequest(0, 16, 600)] * 2, keep)
    assert [len(answer.timing.arrivals) for answer in answers] == [600, 600]
    assert meshes[0].workers["decode-0"].replica.stats().counters.requests_retracted


def test_requests_beyond_the_queue_or_the_context_are_refused(tmp_path):
    limits = "gateway.max_queued_requests=1", "decode.max_running_requests=1"
    requests = [*[PlannedRequest(0, 8, 2)] * 3, PlannedRequest(9, 4096, 1)]
    answers = replay(deploy(tmp_path, *limits), requests)
    codes = [answer.error and answer.error.code for answer in answers]
    assert codes == [None, None, Code.OVERLOADED, Code.INVALID]


def test_the_same_simulation_gives_the_same_times(tmp_path):
    requests = [(index / 7, 30 + 41 * (index % 9), 20 + index % 5) for index in range(40)]
    deployment = deploy(tmp_path, prefill=2, decode=2)
    assert timings(deployment, *requests) == timings(deployment, *requests)


def switching(worker_id, role, at_s, seen):
    async def controller(mesh):
        await asyncio.sleep(at_s)
        await mesh.switch(worker_id, role)
        seen["done_at"] = asyncio.get_running_loop().time()
        seen["cached"] = len(mesh.workers[worker_id].replica.cache_keys)
        seen["workers"] = mesh.workers

    return controller


def computed(worker):
    return worker.replica.stats().counters.prompt_tokens_computed


def test_a_switched_decode_worker_hands_its_stream_over_and_then_computes_prompts(tmp_path):
    seen = {}
    requests = [PlannedRequest(0, 100, 300), PlannedRequest(2, 200, 2), PlannedRequest(2, 200, 2)]
    moved, *_ = replay(
        deploy(tmp_path, decode=2), requests, switching("decode-0", "prefill", 1, seen)
    )
    assert (moved.num_moves, len(moved.timing.arrivals)) == (1, 300)
    # The prefill worker had cached the prompt, and computed the answer so far.
    num_sent = sum(arrival < 1.1 for arrival in moved.timing.arrivals)
    assert max(moved.timing.itls_s) == approx(step_s(100 - 96 + num_sent), abs=step_s(1))
    assert seen["done_at"] == approx(1 + SWITCH_S)
    assert seen["cached"] >= 100 // 16
    switched = seen["workers"]["decode-0"]
    assert (switched.role, computed(switched)) == ("prefill", 200)


def test_a_switched_prefill_worker_passes_its_prompt_on_and_takes_no_other(tmp_path):
    seen = {}
    requests = [PlannedRequest(0, 1024, 2), PlannedRequest(0.15, 8, 2)]
    deployment = deploy(tmp_path, "gateway.local_prefill=never", prefill=2)
    moved, _ = replay(deployment, requests, switching("prefill-0", "decode", 0.1, seen))
    assert moved.timing.ttft_s == approx(0.2 + 4 * step_s(256))
    assert seen["done_at"] == approx(0.1 + SWITCH_S)
    assert computed(seen["workers"]["prefill-1"]) == 1024 + 8


def test_role_balancing_gives_prefill_the_workers_that_a_load_of_prompts_needs(tmp_path):
    meshes = []

    async def keep(mesh):
        meshes.append(mesh)

    requests = [PlannedRequest(index / 2, 1024, 4) for index in range(80)]
    fixed = replay(deploy(tmp_path, decode=3), requests)
    balanced = replay(deploy(tmp_path, "gateway.role_balancing=auto", decode=3), requests, keep)
    assert [each.role for each in meshes[0].switches] == ["prefill", "prefill"]
    assert balanced[-1].timing.ttft_s < fixed[-1].timing.ttft_s / 4


def test_switches_under_load_lose_no_token_and_leak_no_page(tmp_path):
    meshes = []

    async def shuffle(mesh):
        meshes.append(mesh)
        while True:
            for worker_id in ("decode-0", "prefill-0", "decode-0", "prefill-0"):
                role = mesh.workers[worker_id].role
                await mesh.switch(worker_id, "decode" if role == "prefill" else "prefill")
                await asyncio.sleep(0.3)

    requests = [PlannedRequest(index / 8, 20 + 37 * (index % 11), 60) for index in range(80)]
    deployment = deploy(tmp_path, "gateway.local_prefill=never", prefill=2, decode=2)
    answers = replay(deployment, requests, shuffle)
    assert {(answer.error, len(answer.timing.arrivals)) for answer in answers} == {(None, 60)}
    assert sum(answer.num_moves for answer in answers) > 5
    assert not any(each.replica.stats().pools[0].in_use for each in meshes[0].workers.values())


def test_a_controllers_error_ends_the_simulation(tmp_path):
    with pytest.raises(ValueError, match="the role must be prefill or decode"):
        replay(deploy(tmp_path), [PlannedRequest(0, 8, 500)], switching("decode-0", "both", 1, {}))
