import gc
import time
from contextlib import ExitStack

import pytest
from pdmesh.gateway.cache_index import Prompt
from pdmesh.gateway.router import Router

from pdmesh.config.settings import GatewaySettings
from pdmesh.errors import RequestError
from pdmesh.kv.prefix import extend_keys
from pdmesh.rpc.access import Access
from pdmesh.rpc.breaker import FAILURES_TO_OPEN
from pdmesh.rpc.roster import Contact
from pdmesh.v1.worker_pb2 import ROLE_DECODE, ROLE_PREFILL, WORKER_STATE_READY, WorkerRecord

KEYS = extend_keys([], range(480), 30, 16, "")


def router_with(**settings):
    return Router(GatewaySettings(model="m", **settings), "digest")


def join(router, name, agreed=(), active=0, **info):
    role = ROLE_DECODE if name[0] == "d" else ROLE_PREFILL
    defaults = {
        "served_model_name": "m",
        "fingerprint": {"tokenizer": "digest"},
        "context_length": 999,
        "geometries": [{"page_size": 16}],
    }
    pairings = [{"prefill_incarnation": prefill, "transport": "grpc"} for prefill in agreed]
    status = {
        "state": WORKER_STATE_READY,
        "epoch": len(pairings),
        "pairings": pairings,
        "replicas": [{"requests_active": active}],
    }
    info = defaults | info | {"id": name, "incarnation": name, "role": role}
    contact = Contact(WorkerRecord(info=info, status=status), Access())
    if name in router.members:
        record, contact = contact.record, router.members[name].contact
        contact.take(record)
    contact.is_reachable = True
    router.on_member(name, contact)


def prompt(length, salt=""):
    return Prompt(range(length), salt)


def names(route):
    return [target.member.record.info.id for target in [route.decode, *route.prefills]]


def test_decode_goes_by_requests_and_prefill_by_prompt_tokens():
    router = router_with()
    for name in ("p0", "p1", "d0", "d1"):
        join(router, name, agreed=["p0", "p1"])
    with ExitStack() as stack:
        routes = [
            names(stack.enter_context(router.route(prompt(n), 1)))[:2] for n in (900, 10, 10, 10)
        ]
    assert routes == [["d0", "p0"], ["d1", "p1"], ["d0", "p1"], ["d1", "p1"]]
    assert [member.seats[0].sent for member in router.members.values()] == [0] * 4


def test_load_from_other_gateways_counts():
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
    with router.route(prompt(50), 11) as route:
        assert names(route) == ["d-long", "p-long"]
    assert router.route(prompt(50), 950) is None


def test_without_prefill_workers_only_fallback_serves():
    never, fallback = router_with(local_prefill="never"), router_with()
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
    router.on_member("p0", None)
    assert router.why_not_ready() is None
    router.on_member("d0", None)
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
        router.caches.update(router.members[name].seats[replica], KEYS)
    return router


def test_cache_aware_routing_finds_the_replica_with_the_prefix_under_the_same_salt():
    router = with_cache("cache_aware")
    with router.route(prompt(500), 1) as route:
        assert names(route) == ["d1", "p1", "p0"]
        assert [(c.replica, c.uncached_tokens) for c in route.choices] == [(1, 20), (0, 500)]
    with router.route(prompt(500, "tenant"), 1) as route:
        assert names(route)[:2] == ["d0", "p0"]


def test_cache_aware_routing_gives_way_to_load():
    router = with_cache("cache_aware")
    with ExitStack() as stack:
        routes = [names(stack.enter_context(router.route(prompt(900), 1))) for _ in range(7)]
    assert [route[0] for route in routes].count("d0") == 2
    assert [route[1] for route in routes[:6]] == ["p1"] * 5 + ["p0"]


@pytest.mark.parametrize(("policy", "expected"), [("round_robin", "0101"), ("least_load", "1111")])
def test_the_other_policies_ignore_the_cache(policy, expected):
    router, chosen = with_cache(policy), ""
    router.caches.forget(router.members["d1"])
    router.caches.update(router.members["d0"].seats[0], KEYS)
    join(router, "d0", active=1, agreed=["p0", "p1"])
    for _ in expected:
        with router.route(prompt(500), 1) as route:
            chosen += names(route)[0][1]
    assert chosen == expected


def test_a_page_that_one_holder_drops_stays_known_for_the_others():
    router = with_cache("cache_aware")
    (d0,), (d1,) = (router.members[name].seats for name in ("d0", "d1"))
    router.caches.update(d0, KEYS[:10])
    router.caches.update(d1, [], KEYS[5:])
    router.caches.forget(router.members["p1"])
    found = router.caches.cached_tokens(prompt(500))
    assert (found[d0.row], found[d1.row], found.sum()) == (160, 80, 240)


def test_a_lost_workers_row_is_reused_only_once_its_requests_have_ended():
    router = router_with()
    join(router, "d0")
    with router.route(prompt(1), 1) as route:
        row = route.decode.row
        router.on_member("d0", None)
        gc.collect()
        join(router, "d1")
    assert router.members["d1"].seats[0].sent == 0
    del route
    gc.collect()
    join(router, "d2")
    assert router.members["d2"].seats[0].row == row


def test_a_worker_that_keeps_failing_is_the_last_choice_until_it_succeeds():
    router = router_with()
    join(router, "d0")
    join(router, "d1", active=50)
    for _ in range(FAILURES_TO_OPEN):
        router.members["d0"].on_outcome(failed_at=time.monotonic() + 100)
    assert names(router.route(prompt(1), 1)) == ["d1"]
    router.members["d0"].on_outcome(failed_at=None)
    assert names(router.route(prompt(1), 1)) == ["d0"]
