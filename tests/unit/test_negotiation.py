import dataclasses

import pytest

from pdmesh.handoff import negotiation
from pdmesh.kv.geometry import CacheGroup, Geometry, KvDtype, Layout
from pdmesh.v1.worker_pb2 import WorkerInfo, WorkerRecord

GEOMETRY = Geometry(16, Layout.NHD, KvDtype.BFLOAT16, (CacheGroup(2, 2, 64, 64),))
MODEL = {"config": "c", "tokenizer": "t", "weights": "w"}
REFUSED = {"mismatches": [{"field": "dst_page_size"}]}


def mismatches(geometry=None, transports=("grpc",), **changes):
    fields = {"protocol_version": 1, "fingerprint": MODEL}
    prefill = WorkerInfo(**fields, geometries=[GEOMETRY.to_proto()], transports=["nixl", "grpc"])
    theirs = dataclasses.replace(GEOMETRY, **geometry or {})
    decode = WorkerInfo(**fields | changes, geometries=[theirs.to_proto()])
    return negotiation.find_mismatches(
        prefill, negotiation.handshake_request(decode, "", transports)
    )


@pytest.mark.parametrize(
    ("change", "fields"),
    [
        ({}, []),
        ({"geometry": {"layout": Layout.HND}}, ["dst_layout"]),
        ({"geometry": {"dtype": KvDtype.FLOAT16}}, ["dst_dtype"]),
        ({"geometry": {"page_size": 8, "dtype": KvDtype.FLOAT32}}, ["dst_page_size", "dst_dtype"]),
        ({"geometry": {"groups": (CacheGroup(2, 4, 32, 32),)}}, ["dst_groups"]),
        ({"fingerprint": MODEL | {"weights": "x"}}, ["fingerprint.weights"]),
        ({"protocol_version": 2}, ["protocol_version"]),
        ({"transports": ["mooncake"]}, ["transports"]),
    ],
)
def test_a_difference_is_found_even_when_the_item_length_is_the_same(change, fields):
    assert [mismatch.field for mismatch in mismatches(**change)] == fields


def test_a_refusal_names_each_field_both_values_and_the_flag():
    found = mismatches({"page_size": 32, "layout": Layout.HND}, transports=["mooncake"])
    assert negotiation.explain("p", "d", found).splitlines() == [
        "d can't pair with p:",
        "  dst_page_size: 16 on p, 32 on d; set --page-size alike",
        "  dst_kv_item_len: 4096 on p, 8192 on d; it follows from --page-size, --kv-cache-dtype and --model",  # noqa: E501
        "  dst_layout: nhd on p, hnd on d; set --kv-layout alike",
        "  transports: nixl or grpc on p, mooncake on d; set --transport alike",
    ]  # fmt: skip


def worker(name, established=False, **outcomes):
    pairings = [{"prefill_incarnation": key, **outcome} for key, outcome in outcomes.items()]
    status = {"established": established, "pairings": pairings}
    return WorkerRecord(info={"id": name, "incarnation": name}, status=status)


@pytest.mark.parametrize(
    ("decode", "prefills", "exits"),
    [
        (worker("d"), [], False),
        (worker("d", a=REFUSED), ["a"], True),
        (worker("d", a=REFUSED), ["a", "b"], False),
        (worker("d", a=REFUSED, b={"error": "timeout"}), ["a", "b"], False),
        (worker("d", a=REFUSED, b=REFUSED), ["a", "b"], True),
        (worker("d", established=True, a=REFUSED), ["a"], False),
    ],
)
def test_a_new_decode_worker_exits_only_when_all_its_peers_refuse(decode, prefills, exits):
    assert bool(negotiation.refusal_of_decode(decode, list(map(worker, prefills)))) is exits


@pytest.mark.parametrize(
    ("prefill", "decodes", "exits"),
    [
        (worker("p"), [], False),
        (worker("p"), [worker("a", p=REFUSED)], False),
        (worker("p"), [worker("a", True, p=REFUSED)], True),
        (worker("p"), [worker("a", True, p=REFUSED), worker("b", True)], False),
        (worker("p", established=True), [worker("a", True, p=REFUSED)], False),
    ],
)
def test_a_new_prefill_worker_exits_only_before_established_peers(prefill, decodes, exits):
    assert bool(negotiation.refusal_of_prefill(prefill, decodes)) is exits
