"""How much memory a rank has, and whether its part of the model fits there."""

import ctypes
from dataclasses import dataclass
from pathlib import Path

import psutil

from pdmesh.config.settings import WorkerSettings
from pdmesh.config.worker import DEFAULT_MEM_FRACTION
from pdmesh.engine.sizing.weights import estimate_weight_bytes
from pdmesh.errors import StartupError
from pdmesh.models.select import AnySpec
from pdmesh.runtime import cgroups


def format_bytes(num_bytes: float) -> str:
    return f"{num_bytes / 2**30:.2f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"


@dataclass(frozen=True)
class DeviceMemory:
    """The memory of a GPU or of a host, in bytes. `num_ranks` ranks share it equally."""

    total: int
    free: int
    num_ranks: int = 1
    is_host: bool = False

    def static_bytes(self, settings: WorkerSettings) -> int:
        """Returns what one rank's weights and pools may take together."""
        fraction = settings.mem_fraction_static or DEFAULT_MEM_FRACTION
        return int(fraction * self.total / self.num_ranks)

    def explain(self, settings: WorkerSettings) -> str:
        """Returns the arithmetic of `static_bytes`, for a message."""
        shared = f" / {self.num_ranks} ranks" if self.num_ranks > 1 else ""
        return (
            f"--mem-fraction-static {settings.mem_fraction_static or DEFAULT_MEM_FRACTION:g} x "
            f"{format_bytes(self.total)}{shared} = {format_bytes(self.static_bytes(settings))}"
        )


def host_memory(num_ranks: int) -> DeviceMemory:
    """Returns the host's memory, within the limits of this process's cgroups."""
    system = psutil.virtual_memory()
    total = int(system.total)
    free = int(system.available)
    for limit in cgroups.memory_limits():
        total = min(total, limit.limit_bytes)
        free = min(free, limit.limit_bytes - limit.used_bytes)
    return DeviceMemory(total, free, num_ranks, is_host=True)


def return_freed_memory() -> None:
    """glibc keeps what loading has freed, up to a few layers' worth, until it is told not to."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):  # Other C libraries lack it.
        libc.malloc_trim(0)


def check_model_fits(
    settings: WorkerSettings, spec: AnySpec, folder: Path, memory: DeviceMemory, own_ranks: int
) -> None:
    """Refuses, before it loads, a model that is too large for a rank's memory.

    `own_ranks` of this worker's ranks are about to load into `memory`.
    """
    on_cpu = memory.is_host if settings.device == "auto" else settings.device.startswith("cpu")
    weights = estimate_weight_bytes(settings, spec, folder, on_cpu)
    needed = (
        weights.dense // settings.ranks_per_replica
        + weights.experts // settings.tensor_parallel_size
    )
    if needed >= memory.static_bytes(settings):
        available = memory.explain(settings)
    elif needed * own_ranks >= memory.free:
        available = f"the {format_bytes(memory.free)} that are free / {own_ranks}"
    else:
        return
    terms = f"{format_bytes(weights.dense)} of weights / {settings.ranks_per_replica}"
    if weights.experts:
        terms += f" + {format_bytes(weights.experts)} of experts / {settings.tensor_parallel_size}"
    raise StartupError(
        f"the model doesn't fit: a rank needs {terms} = {format_bytes(needed)}, "
        f"and has {available}; "
        "use more memory, a quantised checkpoint, or on GPUs a larger --tensor-parallel-size"
    )
