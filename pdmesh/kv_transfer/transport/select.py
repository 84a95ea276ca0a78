"""Starts the transports that a rank offers."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from pdmesh.errors import StartupError
from pdmesh.kv_transfer.transport.base import Network, Transport, TransportError
from pdmesh.kv_transfer.transport.grpc import GrpcTransport
from pdmesh.kv_transfer.transport.mooncake import MooncakeTransport
from pdmesh.kv_transfer.transport.nixl import NixlTransport

log = logging.getLogger(__name__)

TransportFactory = Callable[[Sequence[Tensor], Network], Transport]

BACKENDS: dict[str, TransportFactory] = {
    "mooncake": partial(MooncakeTransport, rdma=True),
    "mooncake_tcp": partial(MooncakeTransport, rdma=False),
    "nixl": NixlTransport,
    "grpc": GrpcTransport,
}


class Transports:
    """A rank's transports. The best starts at once, and any other when a peer first needs it."""

    def __init__(
        self, names: list[str], memory: Sequence[Tensor], network: Network, fallbacks: Counter[str]
    ) -> None:
        self.names = list(names)
        """The transports on offer, best first. One that fails to start is removed."""
        self._memory = memory
        self._network = network
        self._fallbacks = fallbacks
        self._started: dict[str, Transport] = {}
        self._lock = threading.Lock()
        try:
            if names:
                self.start_first(names)
        except TransportError as error:
            raise StartupError(f"--transport {names[-1]} can't start: {error}") from None

    def start_first(self, names: Sequence[str]) -> Transport:
        """Returns the first of these transports that starts. It can block for a second or more."""
        with self._lock:
            failure = TransportError(f"none of {', '.join(names)} can start")
            offered = [name for name in names if name in self.names]
            for name in offered:
                try:
                    if name not in self._started:
                        self._started[name] = BACKENDS[name](self._memory, self._network)
                    return self._started[name]
                except TransportError as error:
                    failure = error
                    self.names = [other for other in self.names if other != name]
                    if self.names:
                        log.warning("not using transport %s: %s", name, error)
                        self._fallbacks["transport"] += 1
            raise failure
