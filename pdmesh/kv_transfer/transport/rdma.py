"""What this process can use of the machine's RDMA devices, as Linux describes them."""

import os
from pathlib import Path

SYSFS = Path("/sys")
DEVICE_FILES = Path("/dev/infiniband")
PEERMEM_MODULES = ("nvidia_peermem", "nv_peer_mem")


def _active_ports() -> list[tuple[str, str]]:
    ports = []
    for state in sorted(SYSFS.glob("class/infiniband/*/ports/*/state")):
        device, _, port, _ = state.parts[-4:]
        if "ACTIVE" in state.read_text():
            ports.append((device, port))
    return ports


def _open_devices() -> set[str]:
    """Returns the devices whose files this process may open."""
    return {
        name_file.read_text().strip()
        for name_file in SYSFS.glob("class/infiniband_verbs/uverbs*/ibdev")
        if os.access(DEVICE_FILES / name_file.parent.name, os.R_OK | os.W_OK)
    }


def rdma_ports(device: str | None = None) -> list[str]:
    """Returns the active ports that this process can use, as DEVICE:PORT, on one device or all."""
    usable = _open_devices()
    if device:
        usable &= {device}
    return [f"{name}:{port}" for name, port in _active_ports() if name in usable]


def closed_devices() -> list[str]:
    """Returns the active devices that this process can't open.

    A container sees all of the host's devices in /sys, and has files only for those it was given.
    """
    return sorted({device for device, _ in _active_ports()} - _open_devices())


def explain_closed(devices: list[str]) -> str:
    return (
        f"{DEVICE_FILES} has no file that this process can open for {', '.join(devices)} "
        f"(give a container `--device {DEVICE_FILES}`, and on a host run `modprobe ib_uverbs`)"
    )


def has_peermem() -> bool:
    """Whether the kernel module is loaded through which a NIC registers NVIDIA GPUs' memory."""
    return any((SYSFS / "module" / name).exists() for name in PEERMEM_MODULES)
