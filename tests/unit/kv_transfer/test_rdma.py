"""A worker says that it uses RDMA only if it does."""

import os
import subprocess
import sys
from collections import Counter

import pytest

from pdmesh.config.settings import PrefillSettings
from pdmesh.errors import StartupError
from pdmesh.kv_transfer.transport import mooncake
from pdmesh.kv_transfer.transport.available import candidates, check_rdma
from pdmesh.kv_transfer.transport.base import Network
from pdmesh.kv_transfer.transport.rdma import closed_devices, rdma_ports
from tests.support.needs import need_transport
from tests.support.rdma_files import RdmaFiles

STARTS_THE_FIRST_THAT_WORKS = """
import os, torch
from collections import Counter
from pdmesh.kv_transfer.transport.base import Network
from pdmesh.kv_transfer.transport.select import Transports

names = ["mooncake", "mooncake_tcp"]
fallbacks = Counter()
transports = Transports(names, [torch.zeros(4096, dtype=torch.uint8)], Network(), fallbacks)
print(transports.start_first(names).name, fallbacks["transport"], flush=True)
os._exit(0)
"""


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    return RdmaFiles(tmp_path, monkeypatch)


def test_only_active_ports_whose_device_file_is_present_count(files):
    files.add_device("mlx5_0", has_file=False)
    files.add_device("mlx5_1")
    files.add_device("mlx5_2", state="1: DOWN")
    files.add_device("mlx5_3")
    assert rdma_ports() == ["mlx5_1:1", "mlx5_3:1"]
    assert rdma_ports("mlx5_3") == ["mlx5_3:1"]
    assert rdma_ports("mlx5_0") == []
    assert closed_devices() == ["mlx5_0"]
    with pytest.raises(StartupError, match=r"no file that this process can open for mlx5_0 \("):
        check_rdma(PrefillSettings(rdma_devices="mlx5_1,mlx5_0"), ["mooncake"])


@pytest.mark.parametrize(
    ("has_file", "environ", "cause"),
    [(False, {}, "can open for mlx5_0"), (True, {"MC_FORCE_TCP": "1"}, "MC_FORCE_TCP is set")],
)
def test_mooncake_is_called_tcp_where_it_would_use_tcp(files, caplog, has_file, environ, cause):
    need_transport("mooncake")
    files.add_device("mlx5_0", has_file=has_file)
    os.environ.update(environ)
    fallbacks = Counter()
    assert candidates("mooncake", fallbacks) == ["mooncake_tcp"]
    assert fallbacks == {"transport": 1}
    assert cause in caplog.text
    assert "mooncake" not in candidates("auto", Counter())


def test_mooncake_is_offered_over_rdma_where_a_device_can_be_opened(files):
    need_transport("mooncake")
    files.add_device("mlx5_0")
    assert candidates("mooncake", Counter()) == ["mooncake"]
    assert candidates("auto", Counter())[0] == "mooncake"


@pytest.mark.slow
def test_real_mooncake_that_finds_no_nic_fails_over_rdma_and_then_starts_over_tcp():
    need_transport("mooncake")
    if rdma_ports():
        pytest.skip("this machine has RDMA")
    command = [sys.executable, "-c", STARTS_THE_FIRST_THAT_WORKS]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "mooncake_tcp 1"
    assert "not using transport mooncake: Mooncake didn't start" in done.stderr


@pytest.mark.parametrize(
    ("module", "given", "expected"),
    [("nvidia", None, "0"), ("nvidia_peermem", None, None), ("nvidia", "1", "1")],
)
def test_mooncake_registers_through_dma_buf_where_peermem_is_absent(files, module, given, expected):
    files.load_module(module)
    if given:
        os.environ["WITH_NVIDIA_PEERMEM"] = given
    mooncake._configure(Network(), rdma=True)
    assert os.environ.get("WITH_NVIDIA_PEERMEM") == expected


def test_a_recipe_that_asks_mooncake_for_nvlink_is_not_forced_onto_a_nic(files):
    os.environ["MC_FORCE_MNNVL"] = "1"
    mooncake._configure(Network(), rdma=True)
    assert "MC_FORCE_HCA" not in os.environ
