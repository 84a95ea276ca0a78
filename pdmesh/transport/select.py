"""Turns the `transport` setting into the transports that a worker offers."""

import importlib.util
import logging
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from torch import Tensor

from pdmesh.errors import StartupError
from pdmesh.transport.base import Network, Transport, TransportError
from pdmesh.transport.grpc import GrpcTransport
from pdmesh.transport.mooncake import MooncakeTransport
from pdmesh.transport.nixl import NixlTransport

log = logging.getLogger(__name__)

Opener = Callable[[Sequence[Tensor], Network], Transport]

# In order of preference: the module that each needs, and how to start it.
BACKENDS: dict[str, tuple[str, Opener]] = {
    "mooncake": ("mooncake", lambda memory, net: MooncakeTransport(memory, net, rdma=True)),
    "nixl": ("nixl", lambda memory, net: NixlTransport(memory, net, rdma_ports())),
    "mooncake_tcp": ("mooncake", lambda memory, net: MooncakeTransport(memory, net, rdma=False)),
    "grpc": ("grpc", GrpcTransport),
}


def rdma_ports() -> list[str]:
    """This machine's active RDMA ports, as DEVICE:PORT."""
    return [
        f"{state.parents[2].name}:{state.parent.name}"
        for state in sorted(Path("/sys/class/infiniband").glob("*/ports/*/state"))
        if "ACTIVE" in state.read_text()
    ]


def is_installed(name: str) -> bool:
    return importlib.util.find_spec(BACKENDS[name][0]) is not None


def candidates(setting: str, fallbacks: Counter[str]) -> list[str]:
    if setting == "auto":
        return [n for n in BACKENDS if is_installed(n) and (n != "mooncake" or rdma_ports())]
    if not is_installed(setting):
        raise StartupError(
            f"--transport {setting} isn't installed: install pdmesh with its "
            f"'{BACKENDS[setting][0]}' extra (Linux only), or use --transport grpc"
        )
    if setting == "mooncake" and not rdma_ports():
        log.warning(
            "--transport mooncake asks for RDMA, and this machine has no active RDMA device: "
            "using mooncake_tcp"
        )
        fallbacks["transport"] += 1
        return ["mooncake_tcp"]
    return [setting]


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
                        self._started[name] = BACKENDS[name][1](self._memory, self._network)
                    return self._started[name]
                except TransportError as error:
                    failure = error
                    self.names = [other for other in self.names if other != name]
                    if self.names:
                        log.warning("not using transport %s: %s", name, error)
                        self._fallbacks["transport"] += 1
            raise failure
