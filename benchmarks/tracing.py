"""What it costs to trace every request: a traced and a plain mesh take turns at the chat load."""

import argparse
import asyncio
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc
from servers import Server, cpu_seconds, pdmesh_up, running
from tables import standard_error

from pdmesh.bench.load import Load
from pdmesh.client.gateway import Gateway
from pdmesh.config.settings import DEFAULT_MODEL

EXPORT_WAIT_S = 1.2


class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
    num_spans = 0

    def Export(
        self, request: pb.ExportTraceServiceRequest, context: object
    ) -> pb.ExportTraceServiceResponse:
        self.num_spans += sum(len(s.spans) for r in request.resource_spans for s in r.scope_spans)
        return pb.ExportTraceServiceResponse()


def turn(server: Server, args: argparse.Namespace, seed: int) -> tuple[float, float]:
    """Tokens per second, and the mesh's CPU seconds for each request, its export included."""

    async def chat() -> float:
        async with Gateway(server.url) as gateway:
            load = Load(gateway, await gateway.model_name(), args.vocab_size, seed)
            return (await load.chat(args.requests))["output_tokens_per_s"]

    processes = psutil.Process(server.pid).children(recursive=True)
    before, rate = cpu_seconds(processes), asyncio.run(chat())
    time.sleep(EXPORT_WAIT_S)
    return rate, (cpu_seconds(processes) - before) / args.requests


def summary(values: list[float]) -> str:
    return f"{statistics.mean(values):.2f} (standard error {standard_error(values):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--vocab-size", type=int, default=32000)
    parser.add_argument("--requests", type=int, default=8)
    parser.add_argument("--runs", type=int, default=30)
    args = parser.parse_args()
    collector, receiver = grpc.server(ThreadPoolExecutor(1)), Receiver()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, collector)
    endpoint = f"http://127.0.0.1:{collector.add_insecure_port('127.0.0.1:0')}"
    collector.start()
    up = pdmesh_up(args.model)
    with (
        running(up, "/ready") as plain,
        running(["env", f"OTEL_EXPORTER_OTLP_ENDPOINT={endpoint}", *up], "/ready") as traced,
    ):
        pairs = []
        for seed in range(args.runs + 1):
            order = (plain, traced) if seed % 2 else (traced, plain)
            figures = {server: turn(server, args, seed) for server in order}
            pairs.append((figures[plain], figures[traced]))
    del pairs[0]  # It warmed them up.
    print(f"spans for each request: {receiver.num_spans / args.requests / (args.runs + 1):.1f}")
    print(f"plain: {summary([a[0] for a, _ in pairs])} tokens/s")
    print(f"plain: {summary([1e3 * a[1] for a, _ in pairs])} ms of CPU for each request")
    print(f"traced: {summary([100 * (b[0] / a[0] - 1) for a, b in pairs])} % more tokens/s")
    print(f"traced: {summary([1e3 * (b[1] - a[1]) for a, b in pairs])} ms more CPU")


if __name__ == "__main__":
    main()
