"""Traces read back from a real Jaeger, which takes them in Zipkin's format."""

import time

import pytest

from tests.support import tiny
from tests.support.fault_mesh import FaultyMesh
from tests.support.observers import Jaeger
from tests.support.processes import events, streamed_ids

ROOT = "POST /v1/completions"
DECODE = "pdmesh.v1.Decode/Generate"
PREFILL = "pdmesh.v1.Prefill/Prefill"


@pytest.fixture(scope="module")
def traced(model, tmp_path_factory):
    with (
        Jaeger() as jaeger,
        FaultyMesh(model, tmp_path_factory.mktemp("faults"), "auto", **jaeger.env) as mesh,
    ):
        mesh.bootstrap()
        mesh.gateway(env=jaeger.env)
        mesh.processes = {
            name: mesh.worker(name, **mesh.worker_options)
            for name in ("prefill-0", "decode-0", "decode-1")
        }
        for name in ("decode-0", "decode-1"):
            mesh.await_paired(name, "prefill-0")
        yield mesh, jaeger


def lineage(span, spans):
    """Returns the names of the span's known ancestors, from the root down, and then its own."""
    parents = {reference["spanID"] for reference in span["references"]}
    above = [
        name for other in spans if other["spanID"] in parents for name in lineage(other, spans)
    ]
    return [*above, f"{span['service'].removeprefix('pdmesh-')} {span['operationName']}"]


def names(spans):
    return {span["operationName"] for span in spans}


def attempts(spans):
    """Returns the gateway's calls to decode workers, in the order in which they began."""
    wanted = [f"gateway {ROOT}", f"gateway {DECODE}"]
    calls = [span for span in spans if lineage(span, spans) == wanted]
    return sorted(calls, key=lambda span: span["startTime"])


def test_jaeger_shows_the_gateway_decode_prefill_and_transfer_spans_nested(traced):
    mesh, jaeger = traced
    reply = mesh.request(tiny.prompt_of(100), 5)
    spans = jaeger.trace(reply.headers["x-trace-id"], lambda spans: len(spans) == 10)
    found = {span["operationName"]: lineage(span, spans) for span in spans}
    handoff = [f"gateway {ROOT}", f"gateway {DECODE}", f"decode {DECODE}", f"decode {PREFILL}"]
    assert found["kv.transfer"] == [*handoff, "decode kv.transfer"]
    assert found["prefill.chunk"] == [*handoff, f"prefill {PREFILL}", "prefill prefill.chunk"]
    assert found["decode.tokens"] == [*handoff[:3], "decode decode.tokens"]
    (root,) = (span for span in spans if not span["references"])
    assert root["tags"]["gen_ai.response.id"] == reply.json()["id"]


def test_a_failover_is_one_trace_with_a_span_for_each_worker(traced):
    mesh, jaeger = traced
    with mesh.fault("slow"):
        reply = mesh.request(tiny.prompt_of(100), 100, stream=True)
        stream = events(reply)
        begun = [next(stream)]
        workers = mesh.workers().items()
        (lost,) = (
            name for name, worker in workers if "decode" in name and worker["requests_active"]
        )
        time.sleep(0.3)
        mesh.processes[lost].popen.kill()
    assert len(streamed_ids([*begun, *stream])) == 100
    spans = jaeger.trace(
        reply.headers["x-trace-id"],
        lambda spans: len(attempts(spans)) == 2 and "decode.tokens" in names(spans),
    )
    first, second = (span["tags"] for span in attempts(spans))
    assert first["pdmesh.decode_worker"] == lost
    assert first["rpc.response.status_code"] == "UNAVAILABLE"
    assert second["pdmesh.decode_worker"] != lost
    assert first["error"] is True
    assert "error" not in second
    (root,) = (span for span in spans if span["operationName"] == ROOT)
    assert "worker_lost" in str(root["logs"])
    assert "error" not in root["tags"]
