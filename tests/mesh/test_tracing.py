"""Checks the spans that one request leaves in an OTLP collector."""

from collections import Counter

import requests

from tests.support import tiny
from tests.support.processes import eventually

CALLER = "00f067aa0ba902b7"
DECODE = "pdmesh.v1.Decode/Generate"
PREFILL = "pdmesh.v1.Prefill/Prefill"
# Maps a span's (service, name) to its parent's, and to its count for a prompt of three chunks.
TREE = {
    ("gateway", "POST /v1/completions"): (("caller", ""), 1),
    ("gateway", DECODE): (("gateway", "POST /v1/completions"), 1),
    ("decode", DECODE): (("gateway", DECODE), 1),
    ("decode", "decode.queue"): (("decode", DECODE), 1),
    ("decode", PREFILL): (("decode", DECODE), 1),
    ("prefill", PREFILL): (("decode", PREFILL), 1),
    ("prefill", "prefill.queue"): (("prefill", PREFILL), 1),
    ("prefill", "prefill.chunk"): (("prefill", PREFILL), 3),
    ("decode", "kv.transfer"): (("decode", PREFILL), 3),
    ("decode", "decode.tokens"): (("decode", DECODE), 1),
}


def traced(mesh, collector, trace, count, **body):
    headers = {"traceparent": f"00-{trace}-{CALLER}-01"}
    reply = requests.post(mesh.url + "/v1/completions", json=body, headers=headers, timeout=60)
    assert reply.headers["x-trace-id"] == trace

    def spans():
        found = [span for span in collector.spans if span.trace == trace]
        return len(found) >= count and found

    return eventually(spans, "the spans", timeout_s=20)


def test_one_trace_follows_a_request_through_every_process(mesh, collector):
    mesh.post("/flush_cache")  # The request then gets consecutive pages.
    request = {"prompt": tiny.prompt_of(600), "max_tokens": 5, "ignore_eos": True}
    spans = traced(mesh, collector, "1" * 32, 14, **request)
    names = {s.id: (s.resource["service.name"].removeprefix("pdmesh-"), s.name) for s in spans}
    names[CALLER] = "caller", ""
    found = Counter((names[span.id], names[span.parent]) for span in spans)
    assert found == {(name, parent): count for name, (parent, count) in TREE.items()}
    for span in spans:
        if span.name in (DECODE, PREFILL):
            keys = "rpc.system.name", "rpc.method", "rpc.response.status_code"
            assert [span.attributes[key] for key in keys] == ["grpc", span.name, "OK"]
    (root,) = (span.attributes for span in spans if span.parent == CALLER)
    assert root.items() >= {
        ("http.response.status_code", 200),
        ("gen_ai.operation.name", "text_completion"),
        ("gen_ai.request.model", "tiny"),
        ("gen_ai.usage.input_tokens", 600),
        ("gen_ai.usage.output_tokens", 5),
    }
    assert all(span.resource["team"] == "tests" and not span.failed for span in spans)

    decode = mesh.workers()["decode-0"]
    transfers = [span.attributes for span in spans if span.name == "kv.transfer"]
    assert [transfer["pdmesh.end_token"] for transfer in transfers] == [256, 512, 600]
    assert [t["pdmesh.kv.bytes"] for t in transfers] == [n * 6 * 2048 for n in (16, 16, 6)]
    for transfer in transfers:
        assert transfer["pdmesh.kv.ranges"] == 1
        assert transfer["pdmesh.kv.transport"] == decode["pairings"][0]["transport"]
        for side in ("src", "dst"):
            expected = "page_size=16 layout=nhd dtype=float32 kv_item_len=2048 ranks=1"
            assert transfer[f"pdmesh.kv.{side}_geometry"] == expected


def test_a_refused_request_is_a_failed_span(mesh, collector):
    (span,) = traced(mesh, collector, "2" * 32, 1, prompt="a", top_p=2)
    assert span.failed
