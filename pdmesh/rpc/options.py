"""What all of pdmesh's gRPC servers and channels have in common."""

import errno
import socket
from collections.abc import Iterable

import grpc

from pdmesh.config.values import join_address

MAX_MESSAGE_BYTES = 64 << 20

SERVER_OPTIONS: list[tuple[str, int]] = [
    ("grpc.so_reuseport", 0),  # Or two servers would silently share a port.
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.http2.max_pings_without_data", 0),
]

CHANNEL_OPTIONS: list[tuple[str, int]] = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # A call to a peer that froze or vanished fails within the sum of these two.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.use_local_subchannel_pool", 1),  # A new incarnation inherits no back-off.
]


def listen(host: str, port: int) -> socket.socket:
    """A listening socket. Its OSError, unlike gRPC's, says what is wrong."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
        reason = str(reason).partition(" (while")[0]
        raise OSError(
            error.errno, f"can't listen on {join_address(host, port)}: {reason}"
        ) from None


def bind(server: grpc.Server | grpc.aio.Server, host: str, ports: Iterable[int]) -> int:
    """Binds the first of the ports that is free, and returns it."""
    failure = OSError(errno.EINVAL, "no port to listen on")
    for port in ports:
        try:
            listen(host, port).close()
            return server.add_insecure_port(join_address(host, port))
        except OSError as error:
            failure = error
        except RuntimeError:  # Another process took it in between.
            failure = OSError(errno.EADDRINUSE, f"can't listen on {join_address(host, port)}")
    raise failure
