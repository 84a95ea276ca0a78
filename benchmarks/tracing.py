"""Measures what tracing every request costs. A traced and a plain mesh take turns at chat."""

import argparse
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc
from servers import Server, cpu_seconds, pdmesh_up, running
from tables import mean, number, publish, table
from workloads import VOCAB_SIZE, chat_throughput

from pdmesh.config.settings import DEFAULT_MODEL

EXPORT_WAIT_S = 1.2


@dataclass(frozen=True)
class Sample:
    tokens_per_s: float
    cpu_ms_per_request: float
    """The whole mesh's CPU time, including the export of the request's spans."""


class SpanCounter(trace_service_pb2_grpc.TraceServiceServicer):
    num_spans = 0

    def Export(
        self, request: pb.ExportTraceServiceRequest, context: object
    ) -> pb.ExportTraceServiceResponse:
        for resource in request.resource_spans:
            self.num_spans += sum(len(scope.spans) for scope in resource.scope_spans)
        return pb.ExportTraceServiceResponse()


@contextmanager
def collector(counter: SpanCounter) -> Iterator[str]:
    """Serves OTLP, and yields its endpoint."""
    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(counter, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        server.stop(grace=None)


def take_turn(server: Server, seed: int, requests: int, vocab_size: int) -> Sample:
    processes = server.children()
    cpu_before_s = cpu_seconds(processes)
    throughput = chat_throughput(server.url, seed, requests, vocab_size)
    time.sleep(EXPORT_WAIT_S)
    return Sample(throughput, 1e3 * (cpu_seconds(processes) - cpu_before_s) / requests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--vocab-size", type=int, default=VOCAB_SIZE)
    parser.add_argument("--requests", type=int, default=8)
    parser.add_argument("--runs", type=int, default=30)
    args = parser.parse_args()
    counter = SpanCounter()
    command = pdmesh_up(args.model)
    throughput_changes = []
    added_cpu_ms = []
    with (
        collector(counter) as endpoint,
        running(command, "/ready") as plain,
        running(["env", f"OTEL_EXPORTER_OTLP_ENDPOINT={endpoint}", *command], "/ready") as traced,
    ):
        for run in range(1 + args.runs):
            order = (traced, plain) if run % 2 == 0 else (plain, traced)
            samples = {each: take_turn(each, run, args.requests, args.vocab_size) for each in order}
            if run > 0:  # The first run only warms the meshes up.
                off, on = samples[plain], samples[traced]
                throughput_changes.append(100 * (on.tokens_per_s / off.tokens_per_s - 1))
                added_cpu_ms.append(on.cpu_ms_per_request - off.cpu_ms_per_request)
    num_requests = args.requests * (1 + args.runs)
    rows = [
        ["Spans for each request", number(counter.num_spans / num_requests)],
        ["Change in throughput, %", mean(throughput_changes, digits=2)],
        ["Added CPU for each request, ms", mean(added_cpu_ms, digits=1)],
    ]
    name = Path(args.model).name
    publish(f"tracing {name}", table([name, ""], rows), runs=args.runs)


if __name__ == "__main__":
    main()
