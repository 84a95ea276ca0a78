"""Makes OpenTelemetry spans, and exports them as the standard OTEL_ variables say.

Parents are passed explicitly: a request hops between tasks, threads and generators, where
an ambient context would attach spans to the wrong one.
"""

import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from importlib.metadata import entry_points, version

from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.trace import (
    NonRecordingSpan,
    Span,
    SpanContext,
    SpanKind,
    StatusCode,
    TraceFlags,
)
from opentelemetry.util.types import Attributes

from pdmesh.errors import Code, RequestError, StartupError
from pdmesh.telemetry.logs import TRACE_ID

Metadata = Iterable[tuple[str, str | bytes]] | None

_tracer = trace.get_tracer("pdmesh")

OTLP_EXPORTERS = {"grpc": "otlp_proto_grpc", "http/protobuf": "otlp_proto_http"}
FLUSH_TIMEOUT_S = 2.0


def exporter_names(environ: Mapping[str, str]) -> list[str]:
    """Returns the exporters' entry points. There are none unless one, or an endpoint, is named."""

    def otlp_option(option: str) -> str | None:
        general = environ.get(f"OTEL_EXPORTER_OTLP_{option}")
        return environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{option}") or general

    endpoints = {
        "otlp": otlp_option("ENDPOINT"),
        "zipkin": environ.get("OTEL_EXPORTER_ZIPKIN_ENDPOINT"),
    }
    implied = ",".join(name for name, endpoint in endpoints.items() if endpoint)
    chosen = environ.get("OTEL_TRACES_EXPORTER") or implied or "none"
    names = [name.strip() for name in chosen.split(",") if name.strip() != "none"]
    names = ["zipkin_json" if name == "zipkin" else name for name in names]
    if "otlp" in names:
        protocol = otlp_option("PROTOCOL") or "grpc"
        if protocol not in OTLP_EXPORTERS:
            raise StartupError(
                f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}: expected grpc or http/protobuf"
            )
        names[names.index("otlp")] = OTLP_EXPORTERS[protocol]
    return names


def configure_tracing(role: str, instance: str) -> Callable[[], object]:
    """Starts the exporters. Returns a function that sends the spans that are still queued."""
    names = exporter_names(os.environ)
    if not names:
        return lambda: None
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    defaults = {
        "service.name": f"pdmesh-{role}",
        "service.instance.id": instance,
        "service.version": version("pdmesh"),
    }
    resource = Resource.create(defaults).merge(OTELResourceDetector().detect())
    # The SDK's default delay is 5 s, and a killed worker loses whatever it has not sent.
    os.environ.setdefault("OTEL_BSP_SCHEDULE_DELAY", "1000")
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    installed = entry_points(group="opentelemetry_traces_exporter")
    for name in names:
        if name not in installed.names:
            raise StartupError(
                f"OTEL_TRACES_EXPORTER names {name!r}; installed are {sorted(installed.names)}"
            )
        provider.add_span_processor(BatchSpanProcessor(installed[name].load()()))
    trace.set_tracer_provider(provider)
    return provider.force_flush


def start_span(
    name: str,
    parent: Span | Context,
    attributes: Attributes = None,
    kind: SpanKind = SpanKind.INTERNAL,
    start_ns: int | None = None,
) -> Span:
    context = trace.set_span_in_context(parent) if isinstance(parent, Span) else parent
    return _tracer.start_span(name, context, kind, attributes, start_time=start_ns)


def describe_failure(error: BaseException) -> str:
    """A bad request's error can quote the request, so only the field at fault is named."""
    if isinstance(error, RequestError) and error.code in (Code.INVALID, Code.NOT_FOUND):
        return f"bad request: {error.field or 'body'}"
    return str(error)


def mark_failed(span: Span, error: BaseException) -> None:
    error_type = error.code.value if isinstance(error, RequestError) else type(error).__name__
    span.set_status(StatusCode.ERROR, describe_failure(error))
    span.set_attribute("error.type", error_type)


@contextmanager
def span(
    name: str,
    parent: Span | Context,
    attributes: Attributes = None,
    kind: SpanKind = SpanKind.INTERNAL,
) -> Iterator[Span]:
    """Puts a span around the block. An exception marks it as failed, and a cancellation doesn't."""
    current = start_span(name, parent, attributes, kind)
    try:
        yield current
    except Exception as error:
        mark_failed(current, error)
        raise
    finally:
        current.end()


def to_metadata(parent: Span) -> tuple[tuple[str, str], ...]:
    carrier: dict[str, str] = {}
    propagate.inject(carrier, trace.set_span_in_context(parent))
    return tuple(carrier.items())


def trace_id(span: Span) -> str:
    return trace.format_trace_id(span.get_span_context().trace_id)


@contextmanager
def server_span(name: str, metadata: Metadata, attributes: Attributes = None) -> Iterator[Span]:
    """Continues the caller's trace. With tracing off it still has an id, for replies and logs."""
    carrier = {key: value for key, value in metadata or () if isinstance(value, str)}
    with span(name, propagate.extract(carrier, Context()), attributes, SpanKind.SERVER) as current:
        if not current.get_span_context().is_valid:
            current = _unrecorded_span()
        outer_trace_id = TRACE_ID.get()
        TRACE_ID.set(trace_id(current))
        try:
            yield current
        finally:
            TRACE_ID.set(outer_trace_id)


def _unrecorded_span() -> Span:
    context = SpanContext(
        trace_id=random.getrandbits(128) or 1,  # An id of zero is invalid.
        span_id=random.getrandbits(64) or 1,
        is_remote=False,
        trace_flags=TraceFlags(TraceFlags.SAMPLED),
    )
    return NonRecordingSpan(context)


def rpc_server_span(
    method: str, metadata: Metadata, attributes: Attributes = None
) -> AbstractContextManager[Span]:
    return _with_rpc_attributes(server_span(method, metadata, attributes), method)


def rpc_client_span(
    method: str, parent: Span, address: str, attributes: Mapping[str, str]
) -> AbstractContextManager[Span]:
    host, _, port = address.rpartition(":")
    peer: dict[str, str | int] = {"server.address": host.strip("[]"), "server.port": int(port)}
    return _with_rpc_attributes(
        span(method, parent, {**peer, **attributes}, SpanKind.CLIENT), method
    )


@contextmanager
def _with_rpc_attributes(span_scope: AbstractContextManager[Span], method: str) -> Iterator[Span]:
    with span_scope as current:
        status = "CANCELLED"
        try:
            yield current
            status = "OK"
        except Exception as error:
            status = error.code.value if isinstance(error, RequestError) else "UNAVAILABLE"
            raise
        finally:
            current.set_attributes(
                {
                    "rpc.system.name": "grpc",
                    "rpc.method": method,
                    "rpc.response.status_code": status,
                }
            )
