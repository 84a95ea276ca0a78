"""Reads the memory and CPU limits that this process's cgroups set, in v1 or v2.

A cgroup is bound by its ancestors' limits as well as its own, so all that are visible are read.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

PROC_SELF = Path("/proc/self")


@dataclass(frozen=True)
class MemoryLimit:
    limit_bytes: int
    used_bytes: int
    """This counts anonymous memory only, since the kernel can drop cached files."""


@dataclass(frozen=True)
class _Mount:
    folder: Path
    cgroup: PurePosixPath
    """The cgroup that the folder shows. In a container it need not be the hierarchy's root."""
    is_v2: bool


def memory_limits() -> list[MemoryLimit]:
    """Returns one for each cgroup with a limit. A looser limit may have less left under it."""
    limits = []
    for folder in _folders("memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdecimal():  # Without a limit, v2 says "max", and v1 gives a huge number.
            words = _read(folder / "memory.stat").split()
            counters = dict(zip(words[::2], words[1::2], strict=False))
            used = counters.get("anon") or counters.get("total_rss") or 0
            limits.append(MemoryLimit(int(limit), int(used)))
    return limits


def cpu_quota() -> float | None:
    """Returns the tightest quota, as a number of cores, or None if there is none."""
    quotas = []
    for folder in _folders("cpu"):
        if v2_setting := _read(folder / "cpu.max"):
            quota_us, _, period_us = v2_setting.partition(" ")
        else:
            quota_us = _read(folder / "cpu.cfs_quota_us")
            period_us = _read(folder / "cpu.cfs_period_us")
        if quota_us.isdecimal() and period_us.isdecimal():  # "max" and "-1" mean no quota.
            quotas.append(int(quota_us) / int(period_us))
    return min(quotas, default=None)


def _folders(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and its ancestors, for one controller."""
    for mount in _mounts(controller):
        own = _own_cgroup(controller, mount.is_v2)
        if own and own.is_relative_to(mount.cgroup) and ".." not in own.parts:
            below_mount = own.relative_to(mount.cgroup)
            for cgroup in (below_mount, *below_mount.parents):
                yield mount.folder / cgroup
        else:
            # Some containers show their own cgroup at the mount, and name it in another way.
            yield mount.folder


def _own_cgroup(controller: str, is_v2: bool) -> PurePosixPath | None:
    for line in _read(PROC_SELF / "cgroup").splitlines():
        # v1 may join controllers, as in "4:cpu,cpuacct:/pod". The line of v2 names none.
        _, controllers, path = line.split(":", 2)
        is_match = controllers == "" if is_v2 else controller in controllers.split(",")
        if is_match:
            return PurePosixPath(path)
    return None


def _mounts(controller: str) -> Iterator[_Mount]:
    """A host can have both versions mounted, with each controller's files in one of them."""
    for line in _read(PROC_SELF / "mountinfo").splitlines():
        # For example: 37 36 0:33 /pod /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct
        mount, _, filesystem = line.partition(" - ")
        kind, _, source_and_options = filesystem.partition(" ")
        options = source_and_options.rpartition(" ")[2].split(",")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options):
            cgroup, folder = map(_unescape, mount.split(" ")[3:5])
            yield _Mount(Path(folder), PurePosixPath(cgroup), is_v2=kind == "cgroup2")


def _unescape(path: str) -> str:
    """mountinfo writes spaces and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _read(path: Path) -> str:
    """Returns "" for a file that can't be read, as on a system without cgroups."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
