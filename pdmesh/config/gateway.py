"""The gateway's settings."""

from typing import Annotated, Literal

from pydantic import Field

from pdmesh.config.common import ServingSettings
from pdmesh.config.topics import Topic
from pdmesh.config.values import Count, Port, Seconds, Secret, Text

DEFAULT_HTTP_PORT = 8000

RoutingPolicy = Literal["cache_aware", "least_load", "round_robin"]


class GatewaySettings(ServingSettings):
    """Serves clients over HTTP and gRPC."""

    port: Annotated[Port, Topic.NETWORK] = DEFAULT_HTTP_PORT
    """The HTTP API listens on this port. 0 picks a free one."""
    grpc_port: Annotated[Port, Topic.NETWORK] = 0
    """The gRPC API listens on this port. 0 picks a free one."""
    local_prefill: Annotated[Literal["never", "fallback", "auto"], Topic.ROUTING] = "fallback"
    """This says when a decode worker computes a prompt itself. With `fallback` it does so when no
    prefill worker can, and with `auto` also when that is faster."""
    routing_policy: Annotated[RoutingPolicy, Topic.ROUTING] = "cache_aware"
    """This policy chooses each request's prefill and decode replicas."""
    expect_prefill: Annotated[int, Field(ge=0), Topic.ROUTING] = 0
    """`/ready` fails until this many prefill workers have joined once."""
    expect_decode: Annotated[int, Field(ge=0), Topic.ROUTING] = 0
    """`/ready` fails until this many decode workers have joined once."""
    max_queued_requests: Annotated[Count, Topic.SCHEDULING] = 1024
    """The gateway admits at most this many requests beyond those that the decode workers can run
    at once."""
    stream_interval: Annotated[Count, Topic.RESPONSES] = 1
    """After the first event, each event of a stream carries this many tokens, unless the request
    says otherwise."""
    reasoning_parser: Annotated[Literal["none", "qwen3"], Topic.RESPONSES] = "none"
    """`qwen3` moves a chat answer's `<think>` block into `reasoning_content`."""
    max_retries: Annotated[int, Field(ge=0, le=100), Topic.FAILURES] = 3
    """A request is retried after at most this many failures of workers and handoffs."""
    resume_timeout_s: Annotated[Seconds, Topic.FAILURES] = 10.0
    """An interrupted request waits this long for a worker that is starting, silent or full."""
    handover_delay_s: Annotated[float, Field(ge=0, allow_inf_nan=False), Topic.FAILURES] = 5.0
    """Requests have this long to finish on a draining worker, before they move to another."""
    drain_timeout_s: Annotated[Seconds, Topic.FAILURES] = 30.0
    """After SIGTERM, the gateway gives its requests this long to finish. Under `up` the default is
    5."""
    client_timeout_s: Annotated[Seconds, Topic.FAILURES] = 60.0
    """A client is cut off if it takes this long to send its request, or reads nothing for this
    long."""
    api_key: Annotated[Secret | None, Topic.SECURITY] = None
    """Clients must send one of these keys, which are separated by commas. By default no key is
    needed."""
    admin_api_key: Annotated[Secret | None, Topic.SECURITY] = None
    """The admin routes need one of these keys. They are closed if only `api_key` is set."""
    tls_cert: Annotated[Text | None, Topic.SECURITY] = None
    """This PEM file holds the certificate chain that clients see, on HTTP and gRPC."""
    tls_key: Annotated[Text | None, Topic.SECURITY] = None
    """This PEM file holds the key of `tls_cert`."""
