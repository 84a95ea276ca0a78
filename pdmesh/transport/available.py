"""Which transports this machine can offer. Finding out loads none of them."""

import importlib.util
import logging
from collections import Counter
from pathlib import Path

from pdmesh.config.settings import WorkerSettings, flag
from pdmesh.errors import StartupError

log = logging.getLogger(__name__)

# In order of preference, with the module that each needs.
MODULES = {"mooncake": "mooncake", "nixl": "nixl", "mooncake_tcp": "mooncake", "grpc": "grpc"}


def rdma_ports(device: str | None = None) -> list[str]:
    """This machine's active RDMA ports, as DEVICE:PORT, on one device or on all."""
    return [
        f"{state.parents[2].name}:{state.parent.name}"
        for state in sorted(Path("/sys/class/infiniband").glob(f"{device or '*'}/ports/*/state"))
        if "ACTIVE" in state.read_text()
    ]


def is_installed(name: str) -> bool:
    return importlib.util.find_spec(MODULES[name]) is not None


def check_rdma(settings: WorkerSettings, transports: list[str]) -> None:
    """Refuses RDMA settings that would have no effect."""
    for device in settings.rdma_devices.split(",") if settings.rdma_devices else []:
        if not rdma_ports(device):
            active = ", ".join(rdma_ports()) or "none"
            raise StartupError(f"--rdma-devices: {device} has no active port; active are: {active}")
    uses_rdma = rdma_ports() and {"mooncake", "nixl"} & set(transports)
    for name in ("rdma_devices", "rdma_gid_index"):
        if getattr(settings, name) and not uses_rdma:
            raise StartupError(
                f"{flag(name)} needs an RDMA device, and --transport mooncake or nixl"
            )


def candidates(setting: str, fallbacks: Counter[str]) -> list[str]:
    """What a worker with this `transport` setting offers, best first."""
    if setting == "fake":
        return []
    if setting == "auto":
        return [n for n in MODULES if is_installed(n) and (n != "mooncake" or rdma_ports())]
    if not is_installed(setting):
        raise StartupError(
            f"--transport {setting} isn't installed: install pdmesh with its "
            f"'{MODULES[setting]}' extra (Linux only), or use --transport grpc"
        )
    if setting == "mooncake" and not rdma_ports():
        log.warning(
            "--transport mooncake asks for RDMA, and this machine has no active RDMA device: "
            "using mooncake_tcp"
        )
        fallbacks["transport"] += 1
        return ["mooncake_tcp"]
    return [setting]
