"""How much memory a rank has, and whether its part of the model fits there."""

import ctypes
from dataclasses import dataclass
from pathlib import Path

import psutil

from pdmesh.checkpoint.tensors import tensor_sizes
from pdmesh.config.settings import WorkerSettings
from pdmesh.errors import StartupError
from pdmesh.models.spec import ModelSpec

CGROUP = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
DEFAULT_FRACTION = 0.85


def size(num_bytes: float) -> str:
    return f"{num_bytes / 2**30:.2f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"


@dataclass(frozen=True)
class Memory:
    """A GPU's or a host's, which `num_ranks` share equally."""

    total: int
    free: int
    num_ranks: int = 1

    def static_bytes(self, settings: WorkerSettings) -> int:
        """What one rank's weights and pools may take."""
        return int((settings.mem_fraction_static or DEFAULT_FRACTION) * self.total / self.num_ranks)

    def explain(self, settings: WorkerSettings) -> str:
        shared = f" / {self.num_ranks} ranks" if self.num_ranks > 1 else ""
        return (
            f"--mem-fraction-static {settings.mem_fraction_static or DEFAULT_FRACTION:g} x "
            f"{size(self.total)}{shared} = {size(self.static_bytes(settings))}"
        )


def host_memory(num_ranks: int) -> Memory:
    """Within the tightest limit of this process's cgroups, of either version."""
    system = psutil.virtual_memory()
    total, free = int(system.total), int(system.available)
    for folder in _cgroup_folders():
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdecimal():
            words = _read(folder / "memory.stat").split()
            counts = dict(zip(words[::2], words[1::2], strict=False))
            held = int(counts.get("anon") or counts.get("total_rss") or 0)  # Files can be dropped.
            total, free = min(total, int(limit)), min(free, int(limit) - held)
    return Memory(total, free, num_ranks)


def return_freed_memory() -> None:
    """glibc keeps what loading has freed, up to a few layers' worth, unless it is asked for it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cgroup_folders() -> list[Path]:
    folders = []
    for line in _read(OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):
            own = Path(path.lstrip("/"))
            folders += [CGROUP / controllers / part for part in (own, *own.parents)]
    return folders


def check_model_fits(
    settings: WorkerSettings, spec: ModelSpec, folder: Path, memory: Memory, own_ranks: int
) -> None:
    """Before loading, from the tensors' sizes. `own_ranks` of this worker share the memory."""
    loaded = ("model.embed_tokens.", "lm_head.", *(f"{layer.prefix}." for layer in spec.layers))
    sizes = {name: n for name, n in tensor_sizes(folder).items() if name.startswith(loaded)}
    if spec.config.tie_word_embeddings:
        sizes.pop("lm_head.weight", None)
    experts = sum(count for name, count in sizes.items() if ".experts." in name)
    parts = [
        (sum(sizes.values()) - experts, settings.ranks_per_replica, "weights"),
        (experts, settings.tensor_parallel_size, "experts"),
    ]
    needed = sum(count // ranks for count, ranks, _ in parts)
    if needed >= memory.static_bytes(settings):
        has = memory.explain(settings)
    elif needed * own_ranks >= memory.free:
        has = f"the {size(memory.free)} that are free / {own_ranks}"
    else:
        return
    terms = " + ".join(
        f"{size(count)} of {what} / {ranks}" for count, ranks, what in parts if count
    )
    raise StartupError(
        f"the model doesn't fit: a rank needs {terms} = {size(needed)}, and has {has}; "
        "use more memory, a quantised checkpoint, or on GPUs a larger --tensor-parallel-size"
    )
