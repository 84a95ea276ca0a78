"""How many cores there are to use, and how workers share them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

import psutil

from pdmesh.config.values import parse_cpus
from pdmesh.errors import StartupError

CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Machine:
    cores: tuple[tuple[int, ...], ...]
    """Each physical core that this process may use, as its logical CPUs."""
    quota: int | None = None
    """Cores' worth of time that the cgroup allows."""
    can_pin: bool = True
    num_gpus: int = 0

    @property
    def num_threads(self) -> int:
        return min(len(self.cores), self.quota or len(self.cores))


@dataclass(frozen=True)
class Share:
    num_threads: int
    cpus: str | None


def this_machine() -> Machine:
    if not hasattr(os, "sched_getaffinity"):
        count = psutil.cpu_count(logical=False) or 1
        return Machine(tuple((cpu,) for cpu in range(count)), can_pin=False)
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(_read(siblings) or str(cpu), []).append(cpu)
    return Machine(tuple(map(tuple, cores.values())), _quota(), num_gpus=_num_gpus())


def _num_gpus() -> int:
    """Found without torch."""
    present = len(list(Path("/dev").glob("nvidia[0-9]*")))
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return present
    return min(present, sum(name not in ("", "-1") for name in visible.split(",")))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _quota() -> int | None:
    version_1 = [_read(CGROUP / f"cpu/cpu.cfs_{name}_us") for name in ("quota", "period")]
    quota, period = _read(CGROUP / "cpu.max").split() or version_1
    return max(1, int(quota) // int(period)) if quota.isdecimal() else None


def share_out(machine: Machine, ranks: Sequence[int]) -> list[Share]:
    """A share for each worker, by its ranks. With more ranks than cores, each has one thread."""
    total = machine.num_threads
    if sum(ranks) > total:
        return [Share(count, None) for count in ranks]
    # Under a quota other containers have the same CPUs, and pinning would crowd the first few.
    pinned = machine.can_pin and total == len(machine.cores)
    shares = []
    for before, through in pairwise(accumulate(ranks, initial=0)):
        cores = machine.cores[total * before // sum(ranks) : total * through // sum(ranks)]
        cpus = ",".join(str(cpu) for core in cores for cpu in core)
        shares.append(Share(len(cores), cpus if pinned else None))
    return shares


def pin(cpus: str | None) -> None:
    if cpus is None:
        return
    if not hasattr(os, "sched_setaffinity"):
        raise StartupError("--cpus works only on Linux; use --num-threads")
    wanted, allowed = parse_cpus(cpus), os.sched_getaffinity(0)
    if not wanted <= allowed:
        raise StartupError(f"--cpus is {cpus}, and this process may use only {sorted(allowed)}")
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, wanted)
