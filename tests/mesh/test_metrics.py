"""What `/metrics`, `/requests` and `pdmesh status --watch` say of requests that were just made."""

import signal

import pytest

from tests.support import tiny
from tests.support.processes import PDMESH, Process


def test_the_counts_move_by_what_a_request_did(mesh):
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
    times = "pdmesh_time_to_first_token_seconds_sum", "pdmesh_first_token_stage_seconds_sum"
    before = {name: mesh.metric(name) for name in [*expected, *times]}
    mesh.tokens(tiny.prompt_of(600), 7, cache_salt="metrics")
    mesh.request([], 1)
    moved = {name: mesh.metric(name) - value for name, value in before.items()}
    assert {name: moved[name] for name in expected} == expected
    assert moved[times[0]] == pytest.approx(moved[times[1]])
    assert mesh.metric(times[1], stage="prefill") > 0
    assert mesh.metric("pdmesh_worker_ready") == 2


def test_watch_shows_a_request_as_a_waterfall(mesh):
    with Process(
        [*PDMESH, "status", "--watch", "--url", mesh.url], env={"COLUMNS": "120"}
    ) as watch:
        watch.expect("prefill-0 -> decode-0: agreed")
        trace_id = mesh.request(tiny.prompt_of(900), 300, cache_salt="watch").headers["x-trace-id"]
        watch.expect(rf"{trace_id[:8]} +900\+300 .* length +[qp]*t[pt]*d+")
        watch.send(signal.SIGINT)
        assert watch.wait() == 0
