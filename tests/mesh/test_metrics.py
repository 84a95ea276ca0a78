"""Tests what `/metrics`, `/requests` and `pdmesh status --watch` report about new requests."""

import signal

import pytest

from tests.support import tiny
from tests.support.processes import PDMESH, Process


def test_metrics_rise_by_exactly_what_a_request_did(mesh):
    expected = {
        "pdmesh_time_to_first_token_seconds_count": 1,
        "pdmesh_token_gap_seconds_count": 6,
        "pdmesh_kv_transfer_seconds_count": 3,
        "pdmesh_kv_transfer_bytes_sum": 38 * 6 * 2048,
        "pdmesh_worker_kv_bytes_received_total": 38 * 6 * 2048,
        "pdmesh_prompt_tokens_total": 600,
        "pdmesh_answer_tokens_total": 7,
        "pdmesh_request_errors_total": 1,
        "pdmesh_worker_pages": 0,
    }
    ttft = "pdmesh_time_to_first_token_seconds_sum"
    ttft_stages = "pdmesh_first_token_stage_seconds_sum"
    before = {name: mesh.metric(name) for name in [*expected, ttft, ttft_stages]}
    mesh.tokens(tiny.prompt_of(600), 7, cache_salt="metrics")
    mesh.request([], 1)
    moved = {name: mesh.metric(name) - value for name, value in before.items()}
    assert {name: moved[name] for name in expected} == expected
    assert moved[ttft] == pytest.approx(moved[ttft_stages])
    assert mesh.metric(ttft_stages, stage="prefill") > 0
    assert mesh.metric("pdmesh_worker_ready") == 2


def test_status_watch_shows_a_request_as_a_waterfall(mesh):
    with Process(
        [*PDMESH, "status", "--watch", "--url", mesh.url], env={"COLUMNS": "120"}
    ) as watch:
        watch.expect("prefill-0 -> decode-0: agreed")
        trace_id = mesh.request(tiny.prompt_of(900), 300, cache_salt="watch").headers["x-trace-id"]
        watch.expect(rf"{trace_id} +900\+300 .* length +[.qp]*t[.pt]*d+")
        watch.send(signal.SIGINT)
        assert watch.wait() == 0
