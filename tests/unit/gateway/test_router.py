"""The router's choices and readiness, among workers that are only records."""

import gc
import threading
import time
from collections import Counter
from contextlib import ExitStack

import pytest
from pdmesh.gateway.routing.decision import RequestHistory
from pdmesh.gateway.routing.prefix_index import MAX_LOOKUPS, TokenizedPrompt
from pdmesh.gateway.routing.router import Router

from pdmesh.config.settings import GatewaySettings
from pdmesh.errors import Code, RequestError
from pdmesh.kv import keys
from pdmesh.kv.keys import extend_keys
from pdmesh.membership.registry import RemoteWorker
from pdmesh.rpc.breaker import FAILURES_TO_OPEN
from pdmesh.rpc.credentials import ClusterCredentials
from pdmesh.v1.worker_pb2 import (
    FEATURE_GRAMMAR,
    FEATURE_MIN_P,
    FEATURE_SEED,
    ROLE_DECODE,
    ROLE_PREFILL,
    WORKER_STATE_DRAINING,
    WORKER_STATE_READY,
    WORKER_STATE_STARTING,
    WorkerRecord,
)

KEYS = extend_keys([], range(480), 30, 16, "")


def router_with(**settings):
    return Router(GatewaySettings(model="m", **settings), "digest")


def join(router, name, agreed=(), active=0, state=WORKER_STATE_READY, **info):
    """Adds or updates a worker. A name that begins with d is a decode worker's."""
    role = ROLE_DECODE if name[0] == "d" else ROLE_PREFILL
    defaults = {
        "served_model_name": "m",
        "fingerprint": {"tokenizer": "digest"},
        "context_length": 999,
        "geometries": [{"page_size": 16}],
    }
    pairings = [{"prefill_incarnation": prefill, "transport": "grpc"} for prefill in agreed]
    status = {
        "state": state,
        "epoch": len(pairings),
        "pairings": pairings,
        "replicas": [{"requests_active": active}],
    }
    info = defaults | info | {"id": name, "incarnation": name, "role": role}
    remote = RemoteWorker(WorkerRecord(info=info, status=status), ClusterCredentials())
    if name in router.workers:
        record = remote.record
        remote = router.workers[name].remote
        remote.update_record(record)
    remote.is_reachable = True
    router.on_worker(name, remote)


def prompt(length, salt=""):
    return TokenizedPrompt(range(length), salt)


def names(decision):
    return [replica.worker.id for replica in [decision.decode, *decision.prefills]]


def test_decode_load_counts_requests_and_prefill_load_counts_prompt_tokens():
    router = router_with()
    for name in ("p0", "p1", "d0", "d1"):
        join(router, name, agreed=["p0", "p1"])
    with ExitStack() as stack:
        chosen = [
            names(stack.enter_context(router.route(prompt(n), 1)))[:2] for n in (900, 10, 10, 10)
        ]
    assert chosen == [["d0", "p0"], ["d1", "p1"], ["d0", "p1"], ["d1", "p1"]]
    assert [worker.replicas[0].sent_load for worker in router.workers.values()] == [0] * 4


def test_routing_counts_the_load_from_other_gateways():
    router = router_with()
    join(router, "d0", active=5)
    join(router, "d1")
    with router.route(prompt(1), 1) as first, router.route(prompt(1), 1) as second:
        assert names(first) == names(second) == ["d1"]


def test_only_agreed_workers_whose_context_fits_are_chosen():
    router = router_with(local_prefill="never")
    join(router, "p-short", context_length=10)
    join(router, "p-long")
    join(router, "p-refused")
    join(router, "d-short", ["p-short", "p-long"], context_length=60)
    join(router, "d-long", ["p-short", "p-long"], active=9)
    with router.route(prompt(50), 11) as decision:
        assert names(decision) == ["d-long", "p-long"]
    assert router.route(prompt(50), 950) is None


def test_without_prefill_workers_a_request_needs_local_prefill():
    never = router_with(local_prefill="never")
    fallback = router_with()
    for router in (never, fallback):
        join(router, "d0")
    assert fallback.why_not_ready() is None
    with pytest.raises(RequestError, match="local_prefill is never"), never.route(prompt(1), 1):
        pass


@pytest.mark.parametrize(
    ("info", "reason"),
    [
        ({"fingerprint": {"tokenizer": "other"}}, "d0 has tokenizer other, not digest"),
        ({"served_model_name": "other"}, "d0 serves other, not m"),
    ],
)
def test_a_worker_with_another_tokenizer_or_name_is_not_used(info, reason):
    router = router_with()
    join(router, "d0", **info)
    assert reason in router.why_not_ready()


def test_ready_waits_for_the_first_pairing_and_then_only_for_service():
    router = router_with(expect_prefill=1, expect_decode=1)
    join(router, "p0")
    join(router, "d0")
    assert router.why_not_ready() == "0 of 1 prefill and 0 of 1 decode workers have joined"
    join(router, "d0", ["p0"])
    router.on_worker("p0", None)
    assert router.why_not_ready() is None
    router.on_worker("d0", None)
    assert router.why_not_ready() == "no decode worker is available"


def test_a_fake_worker_never_answers_for_a_real_one():
    router = router_with(local_prefill="never")
    join(router, "d-fake", transports=["fake"])
    assert router.why_not_ready() is None
    join(router, "d-real")
    assert "no prefill worker" in router.why_not_ready()


def with_cache(policy):
    """The second replica of p1, and d1, have the first 480 tokens."""
    router = router_with(routing_policy=policy)
    for name in ("p0", "p1", "d0", "d1"):
        join(router, name, agreed=["p0", "p1"], num_replicas=2 if name == "p1" else 1)
    for name, replica in (("p1", 1), ("d1", 0)):
        router.prefix_index.update(router.workers[name].replicas[replica], KEYS)
    return router


def test_cache_aware_routing_finds_the_replica_with_the_prefix_under_the_same_salt():
    router = with_cache("cache_aware")
    with router.route(prompt(500), 1) as decision:
        assert names(decision) == ["d1", "p1", "p0"]
        assert [(c.replica, c.uncached_tokens) for c in decision.prefill_choices] == [
            (1, 20),
            (0, 500),
        ]
    with router.route(prompt(500, "tenant"), 1) as decision:
        assert names(decision)[:2] == ["d0", "p0"]


def test_cache_aware_routing_gives_way_to_load():
    router = with_cache("cache_aware")
    with ExitStack() as stack:
        chosen = [names(stack.enter_context(router.route(prompt(900), 1))) for _ in range(7)]
    assert [decode for decode, *_ in chosen].count("d0") == 2
    assert [prefill for _, prefill, *_ in chosen[:6]] == ["p1"] * 5 + ["p0"]


@pytest.mark.parametrize(("policy", "expected"), [("round_robin", "0101"), ("least_load", "1111")])
def test_round_robin_and_least_load_ignore_the_prefix_cache(policy, expected):
    router = with_cache(policy)
    chosen = ""
    router.prefix_index.forget(router.workers["d1"])
    router.prefix_index.update(router.workers["d0"].replicas[0], KEYS)
    join(router, "d0", active=1, agreed=["p0", "p1"])
    for _ in expected:
        with router.route(prompt(500), 1) as decision:
            chosen += names(decision)[0][1]
    assert chosen == expected


def test_a_page_that_one_replica_evicts_stays_indexed_for_the_others():
    router = with_cache("cache_aware")
    (d0,) = router.workers["d0"].replicas
    (d1,) = router.workers["d1"].replicas
    router.prefix_index.update(d0, KEYS[:10])
    router.prefix_index.update(d1, [], KEYS[5:])
    router.prefix_index.forget(router.workers["p1"])
    found = router.prefix_index.cached_tokens(prompt(500))
    assert (found[d0.row], found[d1.row], found.sum()) == (160, 80, 240)


def test_cache_aware_routing_looks_a_prompt_up_in_each_workers_own_page_size():
    router = router_with(routing_policy="cache_aware")
    page_sizes = {"p16": 16, "p32": 32, "p128": 128, "d16": 16, "d32": 32, "d128": 128}
    for name, page_size in page_sizes.items():
        join(router, name, ["p16", "p32", "p128"], geometries=[{"page_size": page_size}])
        num_cached_tokens = 100 if name == "d16" else 250
        own_keys = extend_keys([], range(500), num_cached_tokens // page_size, page_size, "")
        router.prefix_index.update(router.workers[name].replicas[0], own_keys)
    decision = router.route(prompt(500), 1)
    assert names(decision) == ["d32", "p16", "p32", "p128"]
    assert [500 - choice.uncached_tokens for choice in decision.prefill_choices] == [240, 224, 128]
    router.prefix_index.forget(router.workers["d32"])
    assert names(router.route(prompt(500), 1))[:3] == ["d128", "p16", "p32"]
    assert names(router.route(prompt(127), 1))[0] == "d16"


def test_a_lost_workers_row_is_reused_only_once_its_requests_have_ended():
    router = router_with()
    join(router, "d0")
    with router.route(prompt(1), 1) as decision:
        row = decision.decode.row
        router.on_worker("d0", None)
        gc.collect()
        join(router, "d1")
    assert router.workers["d1"].replicas[0].sent_load == 0
    del decision
    gc.collect()
    join(router, "d2")
    assert router.workers["d2"].replicas[0].row == row


def test_a_worker_that_keeps_failing_is_the_last_choice_until_it_succeeds():
    router = router_with()
    join(router, "d0")
    join(router, "d1", active=50)
    for _ in range(FAILURES_TO_OPEN):
        router.workers["d0"].on_failure(time.monotonic() + 100)
    assert names(router.route(prompt(1), 1)) == ["d1"]
    router.workers["d0"].on_success()
    assert names(router.route(prompt(1), 1)) == ["d0"]


def route_needing(router, *features, **history):
    return router.route(prompt(1), 1, RequestHistory(frozenset(features), **history))


def refusal(router, *features, **history):
    with pytest.raises(RequestError) as raised:
        route_needing(router, *features, **history)
    return raised.value


def test_a_request_goes_only_to_workers_that_have_its_features_even_if_it_has_tried_them():
    router = router_with(local_prefill="never")
    join(router, "p-lacks", missing_features=[FEATURE_SEED])
    join(router, "p-full")
    join(router, "d-lacks", ["p-lacks", "p-full"], missing_features=[FEATURE_SEED])
    join(router, "d-full", ["p-lacks", "p-full"], active=50)
    assert names(route_needing(router, FEATURE_SEED)) == ["d-full", "p-full"]
    tried = {"d-full", "p-full"}
    assert names(route_needing(router, FEATURE_SEED, tried=tried)) == ["d-full", "p-full"]
    for features in ([], [FEATURE_MIN_P]):
        assert set(names(route_needing(router, *features))) == {"d-lacks", "p-lacks", "p-full"}


def test_a_decode_worker_is_preferred_if_its_prefill_worker_has_the_feature_too():
    router = router_with()
    join(router, "p-lacks", missing_features=[FEATURE_SEED])
    join(router, "p-full")
    join(router, "d0", ["p-lacks"])
    join(router, "d1", ["p-full"], active=50)
    assert names(route_needing(router, FEATURE_SEED)) == ["d1", "p-full"]


def test_a_feature_that_only_prefill_workers_lack_needs_local_prefill():
    never = router_with(local_prefill="never")
    fallback = router_with()
    for router in (never, fallback):
        join(router, "p0", missing_features=[FEATURE_SEED])
        join(router, "d0", ["p0"])
    decision = route_needing(fallback, FEATURE_SEED)
    assert names(decision) == ["d0"]
    assert decision.local_prefill
    error = refusal(never, FEATURE_SEED)
    assert error.code is Code.INVALID
    assert "no prefill worker" in str(error)
    assert "local_prefill is never" in str(error)
    never.on_worker("p0", None)
    assert refusal(never, FEATURE_SEED).code is Code.UNAVAILABLE


@pytest.mark.parametrize("state", [WORKER_STATE_STARTING, WORKER_STATE_DRAINING])
def test_a_feature_is_unavailable_and_not_invalid_while_its_only_worker_is_not_ready(state):
    router = router_with()
    assert refusal(router, FEATURE_SEED).code is Code.UNAVAILABLE
    join(router, "d-lacks", missing_features=[FEATURE_SEED])
    join(router, "d-other-model", served_model_name="other")
    join(router, "d-fake", transports=["fake"])
    assert refusal(router, FEATURE_SEED).code is Code.INVALID
    join(router, "d-full", state=state)
    error = refusal(router, FEATURE_SEED)
    assert error.code is Code.UNAVAILABLE
    assert "only workers that support seed" in str(error)


def test_a_request_that_has_lost_its_last_capable_worker_does_not_wait_for_the_others():
    router = router_with()
    join(router, "d-lacks", missing_features=[FEATURE_GRAMMAR])
    assert refusal(router, FEATURE_GRAMMAR, tried={"d-gone"}).code is Code.UNAVAILABLE
    history = RequestHistory(frozenset({FEATURE_GRAMMAR}))
    assert not router.may_recover(history)
    join(router, "d-new", state=WORKER_STATE_STARTING)
    assert router.may_recover(history)


def test_an_answer_can_go_on_with_an_engine_that_caches_in_another_form_or_type():
    router = router_with()
    join(router, "d0")
    join(router, "d1", fingerprint={"tokenizer": "digest", "kv_form": "vllm", "dtype": "bfloat16"})
    assert router.workers["d0"].fingerprint == router.workers["d1"].fingerprint


async def test_a_long_prompt_is_hashed_once_and_off_the_event_loop(monkeypatch):
    num_tokens = 131_072
    router = router_with()
    join(router, "d0", context_length=2 * num_tokens, geometries=[{"page_size": 1}])
    cached = extend_keys([], range(num_tokens), num_tokens // 2, 1, "")
    router.prefix_index.update(router.workers["d0"].replicas[0], cached)
    threads = Counter()

    def digest(*arguments, real=keys._digest):
        threads[threading.current_thread()] += 1
        return real(*arguments)

    monkeypatch.setattr(keys, "_digest", digest)
    long = prompt(num_tokens)
    await router.prefix_index.prepare(long)
    for answer in ([], [], [1, 2]):
        router.route(long, 1, RequestHistory(answer_token_ids=answer))
    assert threading.current_thread() not in threads
    assert threads.total() == 1 + num_tokens  # One is for the salt.
    assert len(long.sampled_keys(1)) <= MAX_LOOKUPS
    assert router.prefix_index.cached_tokens(long).max() == pytest.approx(len(cached), rel=0.001)


def test_a_choice_follows_its_siblings_unless_their_decode_replica_is_full_or_has_failed_it():
    router = router_with(routing_policy="round_robin")
    for name in ("p0", "p1", "d0", "d1"):
        join(router, name, agreed=["p0", "p1"], max_running_requests=2)
    holders = {router.workers[name].replicas[0] for name in ("p1", "d1")}
    failed = RequestHistory(prompt_holders=holders, tried={"d1", "p1"})
    assert names(router.route(prompt(100), 1, failed))[:2] == ["d0", "p0"]
    history = RequestHistory(prompt_holders=holders)
    with ExitStack() as stack:
        chosen = [stack.enter_context(router.route(prompt(100), 1, history)) for _ in range(3)]
    assert [names(each)[:2] for each in chosen] == [["d1", "p1"], ["d1", "p1"], ["d0", "p1"]]
    assert chosen[0].prefill_choices[0].uncached_tokens == 100 % 16
