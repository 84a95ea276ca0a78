"""Which transports this machine can offer. Finding that out imports none of their libraries."""

import importlib.util
import logging
import os
from collections import Counter

from pdmesh.config.rdma import all_devices
from pdmesh.config.settings import WorkerSettings, flag
from pdmesh.errors import StartupError
from pdmesh.kv_transfer.transport.rdma import closed_devices, explain_closed, rdma_ports

log = logging.getLogger(__name__)

MODULES = {"mooncake": "mooncake", "nixl": "nixl", "mooncake_tcp": "mooncake", "grpc": "grpc"}
"""The transports in order of preference, each with the Python module that it needs."""
RDMA_TRANSPORTS = frozenset({"mooncake", "nixl"})


def is_installed(name: str) -> bool:
    return importlib.util.find_spec(MODULES[name]) is not None


def check_rdma(settings: WorkerSettings, transports: list[str]) -> None:
    """Refuses RDMA settings that would have no effect."""
    devices = all_devices(settings.rdma_devices)
    for device in devices:
        if device in closed_devices():
            raise StartupError(f"--rdma-devices: {explain_closed([device])}")
        if not rdma_ports(device):
            active = ", ".join(rdma_ports()) or "none"
            raise StartupError(f"--rdma-devices: {device} has no active port; active are: {active}")
    if rdma_ports() and RDMA_TRANSPORTS.intersection(transports):
        return
    if settings.rdma_devices or settings.rdma_gid_index:
        name = "rdma_devices" if settings.rdma_devices else "rdma_gid_index"
        raise StartupError(f"{flag(name)} needs an RDMA device, and --transport mooncake or nixl")


def _mooncake_rdma_obstacle() -> str:
    """Returns why Mooncake would use TCP if it were asked for RDMA, or an empty string."""
    if rdma_ports():
        return "MC_FORCE_TCP is set" if "MC_FORCE_TCP" in os.environ else ""
    if devices := closed_devices():
        return explain_closed(devices)
    return "this machine has no active RDMA device"


def candidates(setting: str, fallbacks: Counter[str]) -> list[str]:
    """Returns the transports that a worker with this `transport` setting offers, best first."""
    if setting == "fake":
        return []
    if setting == "auto":
        installed = filter(is_installed, MODULES)
        return [name for name in installed if name != "mooncake" or not _mooncake_rdma_obstacle()]
    if not is_installed(setting):
        raise StartupError(
            f"--transport {setting} isn't installed: install pdmesh with its "
            f"'{MODULES[setting]}' extra (Linux only), or use --transport grpc; "
            f"in a clone, run `make install-{MODULES[setting]}`"
        )
    if setting == "mooncake" and (obstacle := _mooncake_rdma_obstacle()):
        log.warning("--transport mooncake asks for RDMA, and %s: using mooncake_tcp", obstacle)
        fallbacks["transport"] += 1
        return ["mooncake_tcp"]
    return [setting]


def offered_by_all(offers: list[list[str]]) -> list[str]:
    """Returns the transports that are in every rank's offer, best first."""
    return [name for name in offers[0] if all(name in offer for offer in offers)]
