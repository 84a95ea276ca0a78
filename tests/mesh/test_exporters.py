"""OTLP over HTTP, and collectors that are dead."""

import socket

import pytest

from tests.support import tiny
from tests.support.ports import free_port
from tests.support.processes import Cluster, eventually


@pytest.fixture
def beside(mesh, model):
    """For another gateway to the same workers."""
    with Cluster(model) as cluster:
        cluster.address = mesh.get("/mesh").json()["bootstrap"]
        yield cluster


def test_otlp_over_http(beside, collector):
    env = {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf", "OTEL_SERVICE_NAME": "over-http"}
    beside.gateway(env=env | {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.http_url})
    eventually(beside.is_ready)
    trace_id = beside.request([5], 2).headers["x-trace-id"]
    services = {"over-http", "pdmesh-decode", "pdmesh-prefill"}
    eventually(
        lambda: (
            {s.resource["service.name"] for s in collector.spans if s.trace == trace_id} == services
        )
    )


def test_collectors_that_refuse_or_never_answer_cost_no_request(beside, reference):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "OTEL_EXPORTER_ZIPKIN_ENDPOINT": f"http://127.0.0.1:{free_port()}",
            "OTEL_BSP_SCHEDULE_DELAY": "10",
            "OTEL_BSP_MAX_QUEUE_SIZE": "8",
            "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "4",
        }
        gateway, prompt = beside.gateway(env=env), tiny.prompt_of(9)
        eventually(beside.is_ready)
        for _ in range(30):
            assert beside.tokens(prompt, 2) == reference.greedy(prompt, 2)
        gateway.popen.terminate()
        assert gateway.wait() == 0
