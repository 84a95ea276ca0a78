"""Each HTTP request gets an id and one line in the access log, and is remembered within limits."""

import json
import logging
import tracemalloc

import pytest
from pdmesh.gateway.quotas import Quotas, Reservation
from pdmesh.gateway.telemetry import recent_requests
from pdmesh.gateway.telemetry.access_log import AccessLog
from pdmesh.gateway.telemetry.metrics import Metrics, ModelMetrics
from pdmesh.gateway.telemetry.request_records import RequestRecord
from pdmesh.gateway.telemetry.timelines import Timeline

from pdmesh.telemetry.logs import _JsonFormatter, _TextFormatter
from tests.support.http_app import client_of

LOGGER = "pdmesh.gateway.telemetry.access_log"
PRIVATE = "my-private-words"
KEY = {"authorization": "Bearer k"}
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": PRIVATE}], "max_tokens": 5}
METRICS = ModelMetrics(Metrics(), "m")


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, LOGGER)
    return lambda: [record for record in caplog.records if record.name == LOGGER]


@pytest.fixture
async def http(model):
    async with client_of(model, api_key="k") as client:
        yield client


@pytest.mark.parametrize(
    ("path", "headers", "body", "status", "outcome"),
    [
        ("/v1/chat/completions", KEY, CHAT, 200, "ok"),
        ("/v1/messages", KEY, CHAT | {"stream": True}, 200, "ok"),
        ("/v1/responses", KEY, {"input": PRIVATE}, 200, "ok"),
        ("/tokenize", KEY, {"prompt": PRIVATE}, 200, "ok"),
        ("/v1/messages", {}, CHAT, 401, "unauthenticated"),
        ("/v1/chat/completions", KEY, CHAT | {"model": PRIVATE}, 404, "not_found"),
        ("/v1/chat/completions", KEY, CHAT | {"reasoning_effort": PRIVATE}, 400, "invalid"),
        ("/v1/chat/completions", KEY, CHAT | {"cache_salt": "OVERLOADED"}, 429, "overloaded"),
        ("/v1/chat/completions", KEY, CHAT | {"cache_salt": "crash"}, 500, "internal"),
        ("/v1/messages", KEY, CHAT | {"stream": True, "cache_salt": "a ABORTED"}, 200, "aborted"),
        ("/v1/completions", KEY | {"content-length": "99999999"}, {}, 413, "invalid"),
        ("/v1/embeddings", KEY, CHAT, 404, "not_found"),
    ],
)
async def test_each_request_has_one_line_with_its_id_and_without_its_text(
    http, lines, path, headers, body, status, outcome
):
    response = await http.post(path, json=body, headers=headers)
    (line,) = lines()
    assert (response.status_code, line.fields["status"]) == (status, status)
    assert (line.fields["route"], line.fields["outcome"]) == (f"POST {path}", outcome)
    assert line.fields["id"] == response.headers["x-request-id"]
    assert PRIVATE not in str(line.fields)


async def test_a_line_has_neither_a_paths_parameter_nor_its_query(http, lines):
    await http.get(f"/v1/models/{PRIVATE}?key={PRIVATE}", headers=KEY)
    assert [line.fields["route"] for line in lines()] == ["GET /v1/models/{name}"]
    assert PRIVATE not in str(lines()[0].fields)


async def test_the_page_is_not_logged(http, lines):
    assert (await http.get("/")).status_code == 200
    assert lines() == []


async def test_a_clients_id_is_kept_and_the_reply_still_has_an_id_of_its_own(http, lines):
    headers = KEY | {"x-request-id": "order/7"}
    replies = [await http.post("/v1/messages", json=CHAT, headers=headers) for _ in range(2)]
    for reply, line in zip(replies, lines(), strict=True):
        assert reply.headers["x-request-id"] == reply.headers["request-id"] == "order/7"
        assert (line.fields["id"], line.fields["response_id"]) == ("order/7", reply.json()["id"])
    assert replies[0].json()["id"] != replies[1].json()["id"]


@pytest.mark.parametrize("client_id", [b"", b"a b", b"a\tb", b"caf\xe9", b"a" * 129])
async def test_an_id_beyond_the_limits_is_replaced(http, client_id):
    reply = await http.post("/v1/messages", json=CHAT, headers=KEY | {"x-request-id": client_id})
    assert reply.headers["x-request-id"] == reply.json()["id"]


async def test_no_client_can_forge_a_field_or_a_line(http, lines):
    await http.get("/a%0Ab%20status=200%1B", headers={"x-request-id": 'a"status=200'})
    (line,) = lines()
    text = _TextFormatter("%(message)s").format(line)
    assert text.startswith(
        r'request id="a\"status=200" route="GET /a\nb status=200\u001b" status=404'
    )
    assert json.loads(_JsonFormatter("gateway").format(line))["status"] == 404


def end_request(access_log, request_id, model_name=None):
    """Ends a request with one answer of that model, or else with a refusal."""
    record = RequestRecord("POST /v1/completions", "127.0.0.1:1", request_id)
    with access_log.recording(record):
        if model_name:
            record.reservation = Reservation(Quotas(int, model_name), "")
            record.reservation.timelines = [Timeline(METRICS)]
        else:
            record.on_failure("unauthenticated", "no key")


def test_without_its_lines_the_access_log_still_finds_a_request(lines):
    access_log = AccessLog(["m"], writes_lines=False)
    end_request(access_log, "a")
    assert [entry["error"] for entry in access_log.find("a")] == ["no key"]
    assert lines() == []


def test_a_flood_stays_within_its_memory_and_displaces_no_other_kind_of_request(monkeypatch):
    share = 100_000
    monkeypatch.setattr(recent_requests, "MAX_BYTES", 3 * share)
    access_log = AccessLog(["quiet", "busy"], writes_lines=False)
    end_request(access_log, "early", "quiet")
    tracemalloc.start()
    for number in range(500):
        end_request(access_log, f"refused-{number}")
        end_request(access_log, f"busy-{number}", "busy")
    num_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert share < num_bytes < 2 * share
    wanted = "early", "refused-0", "refused-499", "busy-0", "busy-499"
    assert [len(access_log.find(each)) for each in wanted] == [1, 0, 1, 0, 1]
    assert access_log.latest_answers()[-1]["id"] == "early"


def test_a_request_and_its_refusal_are_described_with_the_same_fields():
    access_log = AccessLog(["m"])
    end_request(access_log, "a", "m")
    end_request(access_log, "a")
    refused, answered = access_log.find("a")
    assert refused.keys() == answered.keys()
