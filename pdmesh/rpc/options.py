"""The options that pdmesh's gRPC servers and channels share, and how a server binds its port."""

import errno
import socket
from collections.abc import Iterable
from dataclasses import dataclass

import grpc

from pdmesh.config.values import join_address

MAX_MESSAGE_BYTES = 64 << 20
MAX_PENDING_CALLS = 1 << 15
MAX_OPTION_VALUE = 2**31 - 1
LISTEN_BACKLOG = 2048

Options = list[tuple[str, int | str]]


@dataclass(frozen=True)
class Heartbeat:
    """HTTP/2 pings. gRPC's own threads answer them, so a busy process is not taken for dead."""

    interval_s: float = 10.0
    timeout_s: float = 20.0

    @property
    def options(self) -> Options:
        """A call to a peer that froze or vanished fails within `interval_s` plus `timeout_s`."""
        return [
            # gRPC pings after a whole period of silence, which can start a period late.
            ("grpc.keepalive_time_ms", _milliseconds(self.interval_s / 2)),
            ("grpc.http2.ping_timeout_ms", _milliseconds(self.timeout_s)),
            ("grpc.http2.max_pings_without_data", 0),
        ]


def _milliseconds(seconds: float) -> int:
    return min(MAX_OPTION_VALUE, max(1, round(1000 * seconds)))


DEFAULT_HEARTBEAT = Heartbeat()
"""The default heartbeat, for connections whose loss need not be noticed quickly."""

SERVER_OPTIONS: Options = [
    ("grpc.so_reuseport", 0),  # Otherwise two servers would silently share a port.
    ("grpc.http2.max_ping_strikes", 0),  # Callers choose their own heartbeat.
    # By default gRPC cancels those calls of a burst that Python hasn't yet taken up. They should
    # reach admission, which refuses with a typed error.
    ("grpc.server.max_pending_requests", MAX_PENDING_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", MAX_PENDING_CALLS),
    *DEFAULT_HEARTBEAT.options,
]

SMALL_REQUESTS: Options = [("grpc.http2.bdp_probe", 0)]
"""Options for a server whose requests need no wide flow-control windows. To size those windows,
gRPC would ping every client that has just written."""

CHANNEL_OPTIONS: Options = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.min_reconnect_backoff_ms", 3_000),  # Despite its name, this is the connect timeout.
    ("grpc.use_local_subchannel_pool", 1),  # A new incarnation inherits no back-off.
]


def last_wins(options: Options) -> Options:
    """Of two values for one option, gRPC itself would take the first."""
    return list(dict(options).items())


def listen(host: str, port: int) -> socket.socket:
    """Returns a listening socket, or raises an OSError that, unlike gRPC's, says what is wrong."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=LISTEN_BACKLOG)
    except OSError as error:
        reason = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
        reason = str(reason).partition(" (while")[0]
        raise OSError(
            error.errno, f"can't listen on {join_address(host, port)}: {reason}"
        ) from None


def bind(
    server: grpc.Server | grpc.aio.Server,
    host: str,
    ports: Iterable[int],
    credentials: grpc.ServerCredentials | None,
) -> int:
    """Binds the first of the ports that is free, and returns it."""
    failure = OSError(errno.EINVAL, "no port to listen on")
    for port in ports:
        try:
            listen(host, port).close()
            if credentials:
                return server.add_secure_port(join_address(host, port), credentials)
            return server.add_insecure_port(join_address(host, port))
        except OSError as error:
            failure = error
        except RuntimeError:  # Another process took the port in between.
            failure = OSError(errno.EADDRINUSE, f"can't listen on {join_address(host, port)}")
    raise failure
