"""Trace exporters: OTLP over HTTP, and collectors that are dead."""

import socket

import pytest

from tests.support import tiny
from tests.support.ports import free_port
from tests.support.processes import Cluster, eventually


@pytest.fixture
def second(mesh, model):
    """A cluster in which a test starts another gateway to the shared mesh's workers."""
    with Cluster(model) as cluster:
        cluster.address = mesh.get("/mesh").json()["bootstrap"]
        yield cluster


def test_spans_are_exported_as_otlp_over_http(second, collector):
    env = {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf", "OTEL_SERVICE_NAME": "over-http"}
    second.gateway(env=env | {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.http_url})
    eventually(second.is_ready)
    trace_id = second.request([5], 2).headers["x-trace-id"]
    services = {"over-http", "pdmesh-decode", "pdmesh-prefill"}

    def services_in_trace():
        return {span.resource["service.name"] for span in collector.spans if span.trace == trace_id}

    eventually(lambda: services_in_trace() == services)


def test_collectors_that_refuse_or_never_answer_fail_no_request(second, reference):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "OTEL_EXPORTER_ZIPKIN_ENDPOINT": f"http://127.0.0.1:{free_port()}",
            "OTEL_BSP_SCHEDULE_DELAY": "10",
            "OTEL_BSP_MAX_QUEUE_SIZE": "8",
            "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "4",
        }
        gateway = second.gateway(env=env)
        prompt = tiny.prompt_of(9)
        eventually(second.is_ready)
        for _ in range(30):
            assert second.tokens(prompt, 2) == reference.greedy(prompt, 2)
        gateway.popen.terminate()
        assert gateway.wait() == 0
