"""The build of Mooncake that is installed, or advised, is the one for torch's GPU runtime."""

import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from pdmesh.kv_transfer.transport import mooncake_build
from pdmesh.kv_transfer.transport.base import Network, TransportError
from pdmesh.kv_transfer.transport.mooncake import MooncakeTransport

PYPROJECT = Path(__file__).parents[3] / "pyproject.toml"
NOT_FOUND = "cannot open shared object file: No such file or directory"


@pytest.mark.parametrize(
    ("has_gpu", "cuda", "extra", "build"),
    [
        (True, "13.0", "mooncake-cuda", "mooncake-transfer-engine-cuda13"),
        (True, "12.8", "mooncake-cuda12", "mooncake-transfer-engine"),
        (True, None, "mooncake-rocm", "mooncake-transfer-engine-rocm"),
        (False, "13.0", "mooncake", "mooncake-transfer-engine-non-cuda"),
    ],
)
def test_the_chosen_extra_installs_the_build_for_torchs_runtime(has_gpu, cuda, extra, build):
    assert mooncake_build.suitable_extra(has_gpu, cuda) == extra
    (requirement,) = tomllib.loads(PYPROJECT.read_text())["project"]["optional-dependencies"][extra]
    assert Requirement(requirement).name == mooncake_build.DISTRIBUTIONS[extra] == build


@pytest.mark.parametrize("library", ["libcudart.so.12", "libcuda.so.1", "libamdhip64.so.7"])
def test_a_missing_gpu_runtime_is_blamed_on_the_build_and_not_on_libibverbs(monkeypatch, library):
    monkeypatch.setattr(mooncake_build, "installed_builds", lambda: ["mooncake-transfer-engine"])
    message = mooncake_build.explain_import_error(f"{library}: {NOT_FOUND}", "mooncake-cuda")
    assert "`pip uninstall mooncake-transfer-engine`" in message
    assert "'mooncake-cuda' extra" in message
    assert "libibverbs" not in message


def test_a_missing_system_library_names_debians_packages():
    message = mooncake_build.explain_import_error(f"libnuma.so.1: {NOT_FOUND}", "mooncake")
    assert message.endswith("libibverbs1 ibverbs-providers libnuma1 libcurl4")


def test_the_build_without_a_gpu_runtime_refuses_device_memory_over_tcp(monkeypatch):
    monkeypatch.setattr(mooncake_build, "installed_builds", lambda: [mooncake_build.CPU_BUILD])
    memory = [torch.empty(64, dtype=torch.uint8, device="meta")]
    with pytest.raises(TransportError, match="can't read a GPU's memory; run `pip uninstall"):
        MooncakeTransport(memory, Network(), rdma=False)
