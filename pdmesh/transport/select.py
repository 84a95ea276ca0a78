"""Starts the transports that a rank offers."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from pdmesh.errors import StartupError
from pdmesh.transport.base import Network, Transport, TransportError
from pdmesh.transport.grpc import GrpcTransport
from pdmesh.transport.mooncake import MooncakeTransport
from pdmesh.transport.nixl import NixlTransport

log = logging.getLogger(__name__)

Opener = Callable[[Sequence[Tensor], Network], Transport]

BACKENDS: dict[str, Opener] = {
    "mooncake": partial(MooncakeTransport, rdma=True),
    "mooncake_tcp": partial(MooncakeTransport, rdma=False),
    "nixl": NixlTransport,
    "grpc": GrpcTransport,
}


class Transports:
    """The best one starts at once, and another when a peer first needs it."""

    def __init__(
        self, names: list[str], memory: Sequence[Tensor], network: Network, fallbacks: Counter[str]
    ) -> None:
        self.names = list(names)
        self._memory = memory
        self._network = network
        self._fallbacks = fallbacks
        self._started: dict[str, Transport] = {}
        self._lock = threading.Lock()
        try:
            if names:
                self.first(names)
        except TransportError as error:
            raise StartupError(f"--transport {names[-1]} can't start: {error}") from None

    def first(self, names: Sequence[str]) -> Transport:
        """The first of these that starts. It can block for a second or more."""
        with self._lock:
            failure = TransportError(f"none of {', '.join(names)} can start")
            for name in [name for name in names if name in self.names]:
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
