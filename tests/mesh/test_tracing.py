from collections import Counter

import requests

from tests.support import tiny
from tests.support.processes import eventually

CALLER = "00f067aa0ba902b7"
# Each span's service, its parent, and how many a prompt of three chunks has.
TREE = {
    "POST /v1/completions": ("gateway", "caller", 1),
    "pdmesh.v1.Decode/Generate": ("decode", "POST /v1/completions", 1),
    "decode.queue": ("decode", "pdmesh.v1.Decode/Generate", 1),
    "decode.handoff": ("decode", "pdmesh.v1.Decode/Generate", 1),
    "pdmesh.v1.Prefill/Prefill": ("prefill", "decode.handoff", 1),
    "prefill.queue": ("prefill", "pdmesh.v1.Prefill/Prefill", 1),
    "prefill.chunk": ("prefill", "pdmesh.v1.Prefill/Prefill", 3),
    "kv.transfer": ("decode", "decode.handoff", 3),
    "decode.tokens": ("decode", "pdmesh.v1.Decode/Generate", 1),
}


def traced(mesh, collector, trace, count, **body):
    headers = {"traceparent": f"00-{trace}-{CALLER}-01"}
    requests.post(mesh.url + "/v1/completions", json=body, headers=headers, timeout=60)

    def spans():
        found = [span for span in collector.spans if span.trace == trace]
        return len(found) >= count and found

    return eventually(spans, "the spans", timeout_s=20)


def test_one_trace_follows_a_request_through_every_process(mesh, collector):
    mesh.post("/flush_cache")  # Its pages are then consecutive.
    request = {"prompt": tiny.prompt_of(600), "max_tokens": 5, "ignore_eos": True}
    spans = traced(mesh, collector, "1" * 32, 13, **request)
    names = {span.id: span.name for span in spans} | {CALLER: "caller"}
    found = Counter((s.name, s.resource["service.name"], names[s.parent]) for s in spans)
    assert found == {(name, f"pdmesh-{role}", up): n for name, (role, up, n) in TREE.items()}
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
