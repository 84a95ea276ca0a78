import dataclasses
import io
import pickle

import pytest

from pdmesh.kv.geometry import CacheGroup, Geometry, GroupKind, KvDtype, Layout
from pdmesh.kv_transfer.plan.pool_plan import PoolPlan
from pdmesh.kv_transfer.protocol import negotiation, pairings, refusals
from pdmesh.kv_transfer.protocol.mismatch import MismatchError
from pdmesh.v1.worker_pb2 import WorkerInfo, WorkerRecord

GEOMETRY = Geometry(16, Layout.NHD, KvDtype.BFLOAT16, (CacheGroup(2, 2, 64, 64),))
MODEL = {"config": "c", "tokenizer": "t", "weights": "w"}
REFUSED = {"mismatches": [{"field": "dst_page_size"}]}


def info(geometry=None, ranks=1, transports=("nixl", "grpc"), policy=None, **changes):
    geometries = dataclasses.replace(GEOMETRY, **geometry or {}).split(ranks)
    return WorkerInfo(
        **{"protocol_version": 1, "fingerprint": MODEL} | changes,
        geometries=[geometry.to_proto() for geometry in geometries],
        transports=transports,
        policy={"staging_bytes": 1 << 20} | (policy or {}),
    )


def agree(prefill, decode):
    return negotiation.agree(prefill, negotiation.handshake_request(decode, "", decode.transports))


def mismatches(*geometry, ours=None, **decode):
    try:
        agree(info(policy=ours or {"refuse_conversion": True}), info(*geometry, **decode))
    except MismatchError as error:
        return error.mismatches
    return []


@pytest.mark.parametrize(
    ("decode", "terms"),
    [
        ({}, "direct"),
        ({"policy": {"staging": "STAGING_ALWAYS", "checksums": True}}, "staged, checksummed"),
        ({"geometry": {"page_size": 64}}, "converted, staged"),
        (
            {"geometry": {"page_size": 64}, "policy": {"staging": "STAGING_NEVER"}},
            "converted, direct",
        ),
        ({"geometry": {"dtype": KvDtype.FP8_E4M3}}, "converted, staged"),
        ({"ranks": 4}, "converted, staged"),
    ],
)
def test_the_terms_go_by_cost_unless_a_side_demands_otherwise(decode, terms):
    assert pairings.describe_terms(agree(info(), info(**decode)).terms) == terms


def test_large_enough_ranges_are_read_in_place_even_when_converting():
    assert not agree(info({"page_size": 1024}), info({"page_size": 2048})).terms.staged


def test_a_plan_can_be_pickled_while_another_thread_first_uses_it():
    pool_plan = PoolPlan(*[(dataclasses.replace(GEOMETRY),)] * 2)

    class Interrupted(pickle.Pickler):
        def persistent_id(self, value):
            if value is pool_plan.sources[0].groups:
                assert pool_plan.routes

    Interrupted(io.BytesIO()).dump(pool_plan)
    assert pickle.loads(pickle.dumps(pool_plan)).routes == pool_plan.routes


def test_a_staged_chunk_takes_a_quarter_of_the_smaller_buffer():
    (pool_plan,) = agree(
        info(), info({"layout": Layout.HND}, policy={"staging_bytes": 1 << 18})
    ).pool_plans
    assert pool_plan.chunk_pages * pool_plan.page_bytes(pool_plan.routes[0]) == 1 << 16


def test_a_draft_group_moves_only_to_a_worker_that_drafts():
    drafting = info({"groups": (*GEOMETRY.groups, CacheGroup(1, 2, 64, 64, is_draft=True))})
    plans = [agree(drafting, decode) for decode in (drafting, info())]
    assert [[route.group for route in plan.pool_plans[0].routes] for plan in plans] == [[0, 1], [0]]
    assert not plans[1].terms.converted
    with pytest.raises(MismatchError, match=r"dst_ranks\.groups"):
        agree(info(), drafting)


@pytest.mark.parametrize(("layers", "staged"), [(1, True), (300, False)])
def test_a_state_that_is_larger_than_the_staging_buffer_goes_directly(layers, staged):
    state = CacheGroup(layers, 2, 1024, 0, kind=GroupKind.STATE, dtype=KvDtype.FLOAT32)
    sides = (info({"groups": (*GEOMETRY.groups, state)}, ranks) for ranks in (2, 1))
    assert agree(*sides).pool_plans[1].staged == staged


def test_a_state_of_another_type_is_converted_alone_or_refused_by_name():
    def hybrid(dtype, **policy):
        state = CacheGroup(1, 2, 64, 0, kind=GroupKind.STATE, dtype=dtype)
        return info({"groups": (*GEOMETRY.groups, state)}, policy=policy)

    plan = agree(hybrid(KvDtype.FLOAT32), hybrid(KvDtype.BFLOAT16))
    assert [pool_plan.staged for pool_plan in plan.pool_plans] == [False, True]
    with pytest.raises(MismatchError) as raised:
        agree(hybrid(KvDtype.FLOAT32), hybrid(KvDtype.BFLOAT16, refuse_conversion=True))
    assert "--mamba-ssm-dtype" in raised.value.mismatches[0].remedy


@pytest.mark.parametrize(
    ("ours", "decode", "remedy"),
    [
        ("STAGING_NEVER", {"geometry": {"dtype": KvDtype.FLOAT16}}, "needs staging"),
        ("STAGING_NEVER", {"geometry": {"layout": Layout.VECTORIZED_5D}}, "needs staging"),
        ("STAGING_NEVER", {"policy": {"staging": "STAGING_ALWAYS"}}, "--kv-staging alike"),
        ("STAGING_ALWAYS", {"geometry": {"page_size": 2048}}, "-mb to 2 or more on prefill"),
    ],
)
def test_staging_that_cannot_work_is_refused(ours, decode, remedy):
    (mismatch,) = mismatches(ours={"staging": ours}, **decode)
    assert remedy in mismatch.remedy


@pytest.mark.parametrize(
    ("change", "fields"),
    [
        ({}, []),
        ({"geometry": {"layout": Layout.HND}}, ["dst_layout"]),
        ({"geometry": {"dtype": KvDtype.FLOAT16}}, ["dst_dtype"]),
        ({"geometry": {"page_size": 8, "dtype": KvDtype.FLOAT32}}, ["dst_page_size", "dst_dtype"]),
        ({"geometry": {"groups": (CacheGroup(2, 4, 32, 32),)}}, ["dst_ranks.groups"]),
        ({"geometry": {"page_size": 32}, "ranks": 2}, ["dst_page_size", "dst_ranks"]),
        ({"fingerprint": MODEL | {"weights": "x"}}, ["fingerprint.weights"]),
        ({"protocol_version": 2}, ["protocol_version"]),
        ({"transports": ["mooncake"]}, ["transports"]),
    ],
)
def test_a_difference_is_found_even_when_the_item_length_is_the_same(change, fields):
    assert [mismatch.field for mismatch in mismatches(**change)] == fields


def test_a_refusal_names_each_field_both_values_and_the_flag():
    found = mismatches({"page_size": 32, "layout": Layout.HND}, transports=["mooncake"])
    assert refusals.explain("p", "d", found).splitlines() == [
        "d can't pair with p:",
        "  transports: nixl or grpc on p, mooncake on d; set --transport alike",
        "  dst_page_size: 16 on p, 32 on d; set --page-size alike, or --kv-conversion auto on both",
        "  dst_kv_item_len: 4096 on p, 8192 on d; "
        "it follows from --page-size, --kv-cache-dtype and --tensor-parallel-size",
        "  dst_layout: nhd on p, hnd on d; set --kv-layout alike, or --kv-conversion auto on both",
    ]


def worker(name, established=False, **outcomes):
    outcomes = [{"prefill_incarnation": key, **outcome} for key, outcome in outcomes.items()]
    status = {"established": established, "pairings": outcomes}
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
    assert bool(refusals.refusal_of_decode(decode, list(map(worker, prefills)))) is exits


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
    assert bool(refusals.refusal_of_prefill(prefill, decodes)) is exits


def test_workers_that_cache_different_values_are_refused():
    decode = info()
    decode.fingerprint.kv_form = "vllm"
    with pytest.raises(MismatchError, match="kv_form"):
        agree(info(), decode)


@pytest.mark.parametrize(
    ("field", "value"), [("weight_dtype", "int4"), ("activation_dtype", "int8")]
)
def test_workers_that_quantise_differently_are_refused(field, value):
    decode = info()
    setattr(decode.fingerprint, field, value)
    with pytest.raises(MismatchError, match=f"fingerprint.{field}"):
        agree(info(), decode)


def test_each_rank_of_another_engine_reads_the_one_packed_latent_into_staging():
    latent = CacheGroup(2, 1, 48, 32, kind=GroupKind.LATENT)
    ranks = Geometry(16, Layout.NHD, KvDtype.FLOAT32, (latent,)).split(2)
    own = PoolPlan(ranks, ranks, staged=True)
    foreign = PoolPlan(ranks, ranks, staged=True, always_scatters=True)
    assert [(route.source, route.destination) for route in foreign.routes] == [(0, 0), (0, 1)]
    assert all(map(foreign.needs_scatter, foreign.routes))
    # A prefill worker of an earlier release packs by the plan that it knows.
    assert foreign.source_staging_layout.page_bytes == own.source_staging_layout.page_bytes
