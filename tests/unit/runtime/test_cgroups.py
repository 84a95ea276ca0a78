"""Memory and CPU limits, read from fake cgroup trees."""

import pytest

from pdmesh.engine.sizing.memory import DeviceMemory, host_memory
from pdmesh.runtime import cgroups
from pdmesh.runtime.cores import this_machine

MIB = 1 << 20
V2 = ("/", "fs", "cgroup2", "rw,nsdelegate")
V1_MEMORY = ("/", "memory", "cgroup", "rw,memory")
V1_CPU = ("/", "cpu,cpuacct", "cgroup", "rw,cpu,cpuacct")
V1_CPUSET = ("/", "cpuset", "cgroup", "rw,cpuset")


@pytest.fixture
def fake_tree(tmp_path, monkeypatch):
    """A mount is the cgroup that it shows, its folder, its file system and its options."""

    def build(own_cgroups, mounts, files):
        lines = ["22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"]
        for cgroup, folder, kind, options in mounts:
            lines.append(f"30 22 0:26 {cgroup} {tmp_path}/{folder} rw - {kind} cgroup {options}")
        proc = {"proc/cgroup": own_cgroups, "proc/mountinfo": "\n".join(lines)}
        for name, text in (proc | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(cgroups, "PROC_SELF", tmp_path / "proc")
    return build


def v1_quota(folder, quota_us):
    return {f"{folder}/cpu.cfs_quota_us": quota_us, f"{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("own", "parent", "root", "cores"),
    [
        ("200000 100000", "max 100000", "max 100000", 2),
        ("max 100000", "150000 50000", "max 100000", 3),
        ("800000 100000", "250000 100000", "400000 100000", 2.5),
        ("max 100000", "max 100000", "400000 100000", 4),
        ("max 100000", "max 100000", "max 100000", None),
    ],
)
def test_the_tightest_v2_cpu_quota_of_a_cgroup_and_its_ancestors_counts(
    fake_tree, own, parent, root, cores
):
    files = {"fs/pod/box/cpu.max": own, "fs/pod/cpu.max": parent, "fs/cpu.max": root}
    fake_tree("0::/pod/box", [V2], files | {"fs/pod/sibling/cpu.max": "1000 100000"})
    assert cgroups.cpu_quota() == cores


@pytest.mark.parametrize("controllers", ["cpu,cpuacct", "cpuacct,cpu"])
@pytest.mark.parametrize(
    ("own_us", "parent_us", "cores"), [(200_000, -1, 2), (800_000, 300_000, 3), (-1, -1, None)]
)
def test_a_v1_cpu_quota_is_found_under_joined_controllers(
    fake_tree, controllers, own_us, parent_us, cores
):
    files = v1_quota("cpu,cpuacct/pod/box", own_us) | v1_quota("cpu,cpuacct/pod", parent_us)
    files |= v1_quota("cpu,cpuacct", -1) | v1_quota("cpu,cpuacct/other", 1000)
    own_cgroups = f"5:cpuset:/other\n4:{controllers}:/pod/box\n0::/other"
    fake_tree(own_cgroups, [V1_CPUSET, V1_CPU, V2], files)
    assert cgroups.cpu_quota() == cores


@pytest.mark.parametrize(
    ("own", "cores"), [("/a\\x2db", 4), ("/a\\x2db/nested", 2), ("/", 4), ("/../elsewhere", 4)]
)
def test_a_container_may_have_its_own_cgroup_mounted_as_the_root(fake_tree, own, cores):
    mount = ("/a\\134x2db", "cpu", "cgroup", "rw,cpu")
    fake_tree(f"1:cpu:{own}", [mount], v1_quota("cpu", 400_000) | v1_quota("cpu/nested", 200_000))
    assert cgroups.cpu_quota() == cores


@pytest.mark.parametrize(("quota_us", "cores"), [(50_000, 1), (290_000, 2), ("max", None)])
def test_a_machine_has_the_whole_cores_of_a_nested_quota(fake_tree, quota_us, cores):
    fake_tree("0::/pod/box", [V2], {"fs/pod/cpu.max": f"{quota_us} 100000"})
    assert this_machine().quota == cores


@pytest.mark.parametrize(
    ("own", "mount", "limit", "no_limit", "used"),
    [
        ("0::/pod/box", V2, "memory.max", "max", "anon"),
        ("3:cpu:/x\n4:memory:/pod/box", V1_MEMORY, "memory.limit_in_bytes", 2**63, "total_rss"),
    ],
)
def test_the_tightest_memory_limit_counts_and_cached_files_are_free(
    fake_tree, own, mount, limit, no_limit, used
):
    pod = f"{mount[1]}/pod"
    files = {f"{pod}/box/{limit}": no_limit, f"{pod}/{limit}": 64 * MIB}
    fake_tree(own, [mount], files | {f"{pod}/memory.stat": f"file 5\n{used} {MIB}"})
    assert host_memory(4) == DeviceMemory(64 * MIB, 63 * MIB, 4, is_host=True)


def test_a_looser_ancestor_with_less_left_decides_the_free_memory(fake_tree):
    files = {"fs/pod/box/memory.max": 32 * MIB, "fs/pod/memory.max": 64 * MIB}
    fake_tree("0::/pod/box", [V2], files | {"fs/pod/memory.stat": f"anon {60 * MIB}"})
    assert host_memory(1) == DeviceMemory(32 * MIB, 4 * MIB, is_host=True)


@pytest.mark.usefixtures("fake_tree")
def test_a_system_without_cgroups_has_no_limits():
    assert (cgroups.cpu_quota(), cgroups.memory_limits()) == (None, [])
