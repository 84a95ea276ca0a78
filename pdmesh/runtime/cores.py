"""Counts the cores that this process may use, divides them among workers, and pins to them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

import psutil

from pdmesh.config.values import parse_cpus
from pdmesh.errors import StartupError
from pdmesh.runtime import cgroups


@dataclass(frozen=True)
class Machine:
    cores: tuple[tuple[int, ...], ...]
    """Each physical core that this process may use, as its logical CPUs."""
    quota: int | None = None
    """How many whole cores' worth of time the cgroups allow, if they set a quota."""
    can_pin: bool = True
    num_gpus: int = 0

    @property
    def num_threads(self) -> int:
        return min(len(self.cores), self.quota or len(self.cores))


@dataclass(frozen=True)
class CoreShare:
    """One worker's part of a machine."""

    num_threads: int
    cpus: str | None
    """The logical CPUs to pin the worker to, as `--cpus` takes them, or None not to pin it."""


def this_machine() -> Machine:
    if not hasattr(os, "sched_getaffinity"):
        count = psutil.cpu_count(logical=False) or 1
        return Machine(tuple((cpu,) for cpu in range(count)), can_pin=False)
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        cores.setdefault(_core_of(cpu), []).append(cpu)
    quota = cgroups.cpu_quota()
    return Machine(
        cores=tuple(map(tuple, cores.values())),
        quota=None if quota is None else max(1, int(quota)),
        num_gpus=_num_gpus(),
    )


def _core_of(cpu: int) -> str:
    """Returns a name that the logical CPUs of one physical core have in common."""
    siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    try:
        return siblings.read_text().strip() or str(cpu)
    except OSError:
        return str(cpu)


def _num_gpus() -> int:
    """Counts the visible NVIDIA GPUs without loading torch."""
    num_present = len(list(Path("/dev").glob("nvidia[0-9]*")))
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return num_present
    names = [name for name in visible.split(",") if name not in ("", "-1")]
    return min(num_present, len(names))


def gpu_number_on_node(index: int) -> int:
    """Returns the node's own number for `cuda:INDEX`, if CUDA_VISIBLE_DEVICES gives one."""
    visible = dict(enumerate(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
    name = visible.get(index, "").strip()
    return int(name) if name.isdecimal() else index


def divide_cores(machine: Machine, ranks: Sequence[int]) -> list[CoreShare]:
    """Gives each worker a share in proportion to its number of ranks.

    With more ranks than cores, each rank gets one thread, and no worker is pinned.
    """
    num_cores = machine.num_threads
    total_ranks = sum(ranks)
    if total_ranks > num_cores:
        return [CoreShare(num_ranks, None) for num_ranks in ranks]
    # Under a quota other containers have the same CPUs, and pinning would crowd the first few.
    should_pin = machine.can_pin and num_cores == len(machine.cores)
    bounds = [num_cores * count // total_ranks for count in accumulate(ranks, initial=0)]
    shares = []
    for start, end in pairwise(bounds):
        cores = machine.cores[start:end]
        cpus = ",".join(str(cpu) for core in cores for cpu in core)
        shares.append(CoreShare(len(cores), cpus if should_pin else None))
    return shares


def pin(cpus: str | None) -> None:
    """Restricts all of this process's threads to these CPUs."""
    if cpus is None:
        return
    if not hasattr(os, "sched_setaffinity"):
        raise StartupError("--cpus works only on Linux; use --num-threads")
    wanted = parse_cpus(cpus)
    allowed = os.sched_getaffinity(0)
    if not wanted <= allowed:
        raise StartupError(f"--cpus is {cpus}, and this process may use only {sorted(allowed)}")
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, wanted)
