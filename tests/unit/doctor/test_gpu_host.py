"""What `pdmesh doctor` says of a GPU host. Torch's facts and the system's files are made up."""

import importlib.util
import os
import resource
import shutil
import sysconfig
from types import SimpleNamespace

import pytest

from pdmesh.doctor import gpu, machine, network
from pdmesh.doctor.check import Check
from pdmesh.doctor.torch_facts import Gpu, TorchFacts
from pdmesh.kv_transfer.transport import mooncake_build
from tests.support.needs import need, need_transport
from tests.support.rdma_files import RdmaFiles

H100 = Gpu(name="H100", memory_bytes=80 << 30)
CUDA = {"cuda": "13.0", "driver_cuda": "13.0"}


def facts(**fields):
    return TorchFacts(version="2.13.0", **fields)


def by_subject(checks):
    return {check.subject: f"{check.verdict} {check.detail}" for check in checks}


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A machine with no GPU and no NIC. A test adds the files of those that it needs."""
    for name in ("NVIDIA_DEVICE", "AMD_DEVICE", "PCI_DEVICES"):
        monkeypatch.setattr(gpu, name, tmp_path / name)
    for name in (*gpu.VISIBILITY_VARIABLES, *network.ALLOCATOR_VARIABLES, "WITH_NVIDIA_PEERMEM"):
        monkeypatch.delenv(name, raising=False)
    return RdmaFiles(tmp_path, monkeypatch)


@pytest.fixture
def working_triton(monkeypatch):
    monkeypatch.setattr(gpu, "check_triton", lambda device: Check("ok", "Triton", device))


def add_pci_device(name, vendor, kind):
    folder = gpu.PCI_DEVICES / name
    folder.mkdir(parents=True)
    (folder / "vendor").write_text(f"{vendor}\n")
    (folder / "class").write_text(f"{kind}\n")


@pytest.mark.parametrize("build", [{}, {"cuda": "13.0", "error": "Found no NVIDIA driver"}])
def test_a_host_without_a_gpu_hears_nothing_of_gpus(host, monkeypatch, build):
    add_pci_device("0000:00:02.0", "0x8086", "0x030000")
    add_pci_device("0000:00:03.0", "0x10de", "0x060400")
    host.add_device("mlx5_0")
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    assert list(gpu.check_gpus(facts(**build))) == []
    assert list(by_subject(network.check_rdma(facts(**build)))) == ["RDMA", "locked memory"]


@pytest.mark.parametrize(
    ("device", "fields", "verdict", "remedy"),
    [
        ("NVIDIA_DEVICE", {}, "note", "install its CUDA build"),
        ("AMD_DEVICE", {"cuda": "13.0", "error": "no driver"}, "note", "install its ROCm build"),
        ("AMD_DEVICE", {"rocm": "7.1", "error": "No HIP GPUs"}, "FAIL", "`video` and `render`"),
        ("NVIDIA_DEVICE", CUDA | {"driver_cuda": "12.8"}, "FAIL", "torch's build for CUDA 12"),
        (
            "NVIDIA_DEVICE",
            CUDA | {"error": "Error 802"},
            "FAIL",
            "Error 802; see what `nvidia-smi`",
        ),
        ("NVIDIA_DEVICE", CUDA | {"error": "no kernel", "gpus": [H100]}, "FAIL", "torch for H100"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_explained(host, device, fields, verdict, remedy):
    getattr(gpu, device).touch()
    (check,) = gpu.check_gpus(facts(**fields))
    assert check.verdict == verdict
    assert remedy in check.detail


def test_gpus_that_were_hidden_on_purpose_are_no_failure(host, monkeypatch):
    gpu.NVIDIA_DEVICE.touch()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    found = by_subject(gpu.check_gpus(facts(**CUDA, error="No CUDA GPUs are available")))
    assert found == {"GPUs": "note none, with CUDA_VISIBLE_DEVICES=; unset that"}


def test_a_card_without_its_device_file_points_to_the_driver_and_the_container(host):
    add_pci_device("0000:17:00.0", "0x10de", "0x030200")
    assert "--gpus all" in by_subject(gpu.check_gpus(facts(cuda="13.0")))["GPUs"]


def test_triton_needs_a_c_compiler_and_pythons_headers(host, working_triton, monkeypatch, tmp_path):
    def findings():
        return by_subject(gpu.check_gpus(facts(**CUDA, gpus=[H100])))

    monkeypatch.setattr(sysconfig, "get_path", lambda *_: tmp_path)
    monkeypatch.setenv("CC", "no-compiler")
    assert findings()["C compiler"].startswith("FAIL Triton needs one, and finds no no-compiler")
    monkeypatch.setenv("CC", "sh")
    assert findings()["C compiler"].startswith("FAIL Triton needs Python.h")
    (tmp_path / "Python.h").touch()
    assert findings() == {
        "GPUs": "ok 1 x H100 (80 GiB), on CUDA 13.0",
        "C compiler": f"ok {shutil.which('sh')}, with Python's headers",
        "Triton": "ok cuda",
    }


@pytest.mark.parametrize(("free_mib", "verdict"), [(64, "FAIL"), (1024, "ok")])
def test_several_gpus_need_shared_memory(host, working_triton, monkeypatch, free_mib, verdict):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_mib << 20))
    found = by_subject(gpu.check_gpus(facts(**CUDA, gpus=[H100] * 2)))
    assert found["shared memory"].startswith(f"{verdict} {free_mib} MiB")


def test_nics_without_device_files_fail_unless_one_has_its_file(host):
    host.add_device("mlx5_0", has_file=False)
    assert "FAIL hosts will use TCP" in by_subject(network.check_rdma(facts()))["RDMA"]
    host.add_device("mlx5_1")
    assert by_subject(network.check_rdma(facts()))["RDMA"] == "ok mlx5_1:1"


def test_a_limit_on_locked_memory_fails_only_beside_rdma(host, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (8 << 20, 8 << 20))
    assert by_subject(network.check_rdma(facts()))["locked memory"].startswith("note 8 MiB")
    host.add_device("mlx5_0")
    assert by_subject(network.check_rdma(facts()))["locked memory"].startswith("FAIL 8 MiB")


@pytest.mark.parametrize(
    ("module", "has_dma_buf", "variable", "expected"),
    [
        ("nvidia_peermem", False, None, "ok through nvidia-peermem"),
        ("nvidia", True, None, "ok through DMA-BUF"),
        ("nvidia_peermem", True, "0", "ok through DMA-BUF"),
        ("nvidia", True, "1", "FAIL WITH_NVIDIA_PEERMEM"),
        ("nvidia_peermem", False, "0", "FAIL WITH_NVIDIA_PEERMEM"),
        ("nvidia", False, None, "FAIL a NIC can't register GPU memory; run `modprobe"),
    ],
)
def test_a_nic_needs_peermem_or_dma_buf(host, monkeypatch, module, has_dma_buf, variable, expected):
    host.add_device("mlx5_0")
    host.load_module(module)
    if variable:
        monkeypatch.setenv("WITH_NVIDIA_PEERMEM", variable)
    found = by_subject(network.check_rdma(facts(**CUDA, gpus=[H100], has_dma_buf=has_dma_buf)))
    assert found["GPUDirect RDMA"].startswith(expected)


def test_expandable_segments_are_noted_on_a_gpu_host(host, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    found = by_subject(network.check_rdma(facts(**CUDA, gpus=[H100])))
    assert found["GPU allocator"].endswith("remove that from PYTORCH_CUDA_ALLOC_CONF")


@pytest.mark.slow
def test_mooncakes_build_for_cpus_fails_only_on_a_gpu_host():
    need_transport("mooncake")
    if mooncake_build.installed_builds() != [mooncake_build.CPU_BUILD]:
        pytest.skip("another build of Mooncake is installed")
    assert network.check_mooncake(facts()).verdict == "ok"
    check = network.check_mooncake(facts(**CUDA, gpus=[H100]))
    assert check.verdict == "FAIL"
    assert check.detail.endswith("install pdmesh with its 'mooncake-cuda' extra")


@pytest.mark.slow
def test_the_triton_check_runs_a_kernel_and_needs_a_cache_that_it_can_write(monkeypatch, tmp_path):
    need(importlib.util.find_spec("triton"), "the triton package")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    check = gpu.check_triton("cpu")
    assert check.verdict == "ok", check
    monkeypatch.setenv("TRITON_CACHE_DIR", os.devnull + "/cache")
    assert "set TRITON_CACHE_DIR" in gpu.check_triton("cpu").detail


@pytest.mark.slow
def test_the_real_probe_describes_this_machines_torch():
    import torch

    found = by_subject(machine.check_machine())
    assert found["torch"] == f"ok {torch.__version__}, {torch.cuda.device_count()} GPUs"
