"""The settings that spread a worker over nodes, and that give its GPUs their memory and NICs."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pdmesh.config.settings import DecodeSettings
from pdmesh.config.sources import from_flags, to_flags
from pdmesh.engine.executor.thread_device import use_on_every_thread
from pdmesh.engine.sizing.memory import DeviceMemory
from pdmesh.errors import StartupError
from pdmesh.kv_transfer.transport import nixl
from pdmesh.kv_transfer.transport.available import check_rdma
from pdmesh.kv_transfer.transport.base import Network
from pdmesh.launch.plan import UpOptions, make_plan
from pdmesh.recipes.load import RecipeOptions, load_single
from pdmesh.runtime.cores import Machine
from tests.support.rdma_files import RdmaFiles

NICS = ",".join(f"mlx5_{index}" for index in range(8))
GIB = 2**30


def decode(*flags, **environ):
    return from_flags(DecodeSettings, "decode", flags, environ)


def planned(num_gpus, *overrides, **options):
    options = UpOptions(overrides=["device=cuda", *overrides], **options)
    return make_plan(options, Machine(((0,),), num_gpus=num_gpus), {}).workers


@pytest.mark.parametrize(
    "line",
    [
        "--nnodes 2 --node-rank 1 --dist-init-addr first:5000",
        "--nnodes 2 --node-rank 1 --nccl-init-addr first:5000",
        "--nnodes 2 --node-rank 1 --master-addr first --master-port 5000",
        "-n 2 -r 1 --master-addr first --master-port 5000",
        "--ranks-per-node 4 --node-rank 1 --dist-init-addr first:5000",
    ],
)
def test_sglangs_and_vllms_flags_give_a_node_its_ranks(line):
    settings = decode("--tp=8", *line.split())
    assert settings.first_node == ("first", 5000)
    assert settings.ranks_of_node(settings.node_rank) == range(4, 8)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("--tp 4 --nnodes 3", "--nnodes is '3': it must divide the worker's 4 ranks"),
        ("--tp 4 --nnodes 2 --ranks-per-node 1", "--ranks-per-node 1 makes it 4"),
        ("--tp 4 --nnodes 2 --node-rank 2", "it counts from 0, and --nnodes is 2"),
        ("--tp 4 --node-rank 1", "it counts from 0, and --nnodes is 1"),
        ("--tp 4 --nnodes 2", "each needs --dist-init-addr"),
        ("--dist-init-addr tcp://first:1", "expected HOST or HOST:PORT"),
        ("--headless", "remove it"),
    ],
)
def test_node_flags_that_cannot_work_are_refused_with_the_cause(line, reason):
    with pytest.raises(StartupError, match=reason):
        _ = decode(*line.split()).first_node


def test_up_refuses_the_flags_of_a_node_that_is_started_by_hand():
    with pytest.raises(StartupError, match="started by hand"):
        planned(0, "tp_size=2", "nnodes=2", "dist_init_addr=first")


@pytest.mark.parametrize(
    ("num_gpus", "overrides", "expected"),
    [
        (2, [], [("cuda:0", 68), ("cuda:1", 68)]),
        (1, [], [("cuda:0", 34), ("cuda:0", 34)]),
        (2, ["device=cuda:1"], [("cuda:1", 34), ("cuda:1", 34)]),
        (2, ["prefill.device=cuda:0"], [("cuda:0", 68), ("cuda:1", 68)]),
        (2, ["prefill.tp_size=2"], [("cuda:0", 34), ("cuda:0", 34)]),
        (1, ["mem_fraction_static=0.45"], [("cuda:0", 36), ("cuda:0", 36)]),
        (1, ["mem_fraction_static=0.9"], [("cuda:0", 34), ("cuda:0", 34)]),
        (1, ["engine=vllm"], [("cuda:0", 34), ("cuda:0", 34)]),
    ],
)
def test_workers_that_share_a_gpu_of_80_gib_divide_it(num_gpus, overrides, expected):
    memory = DeviceMemory(total=80 * GIB, free=80 * GIB)
    started = [decode(*to_flags(worker)) for worker in planned(num_gpus, *overrides)]
    assert [(each.device, memory.static_bytes(each) / GIB) for each in started] == expected


def test_more_workers_than_gpus_are_spread_over_all_of_them():
    workers = planned(2, prefill=2)
    found = [(worker.device, worker.mem_fraction_static) for worker in workers]
    assert found == [("cuda:0", 0.425), ("cuda:1", None), ("cuda:0", 0.425)]


def nics(settings, ranks=range(4)):
    return [Network().for_rank(settings, rank).rdma_device for rank in ranks]


def test_two_workers_on_a_node_take_the_nics_of_their_own_gpus(monkeypatch):
    first, second = planned(8, "tp_size=4", f"rdma_devices={NICS}", "rdma_gid_index=1,3")
    assert nics(first) + nics(second) == NICS.split(",")
    assert Network().for_rank(second, 1).rdma_gid_index == "3"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6,7,2,3")
    assert nics(first) == ["mlx5_6", "mlx5_7", "mlx5_2", "mlx5_3"]
    on_vllm = second.model_copy(update={"engine": "vllm"})
    assert nics(on_vllm) == nics(first)


def test_each_of_a_workers_nodes_starts_again_at_its_first_nic():
    settings = decode("--tp=4", "--nnodes=2", "--device=cuda:2", f"--rdma-devices={NICS}")
    assert nics(settings) == ["mlx5_2", "mlx5_3"] * 2


def test_all_gpus_share_a_list_that_is_given_under_sglangs_name(tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("version: 1\nmodel: m\naggregated: {disaggregation-ib-device: 'a,b'}")
    overridden = RecipeOptions(overrides=["aggregated.disaggregation_ib_device=a,b"])
    for settings in [
        decode("--disaggregation-ib-device", "a, b"),
        decode("--disaggregation_ib_device=a,b"),
        decode(PDMESH_DISAGGREGATION_IB_DEVICE="a,b"),
        decode(*to_flags(planned(1, "disaggregation_ib_device=a,b")[1])),
        planned(1, "decode.disaggregation_ib_device=a,b")[1],
        load_single(str(recipe), RecipeOptions(), {}).groups[0].settings,
        load_single(str(recipe), overridden, {}).groups[0].settings,
    ]:
        assert nics(settings.model_copy(update={"tensor_parallel_size": 2}), (0, 1)) == ["a,b"] * 2


def test_a_json_map_gives_each_gpu_its_nics(tmp_path):
    by_gpu = '{"2": "a, b", "3": "c"}'
    file = tmp_path / "nics.json"
    file.write_text(by_gpu)
    for value in (by_gpu, str(file)):
        settings = decode("--tp=4", "--device=cuda:2", "--disaggregation-ib-device", value)
        assert nics(settings, (0, 1)) == ["a,b", "c"]
        with pytest.raises(StartupError, match="no entry for GPU 4"):
            nics(settings)
    with pytest.raises(StartupError, match="expected GPUs' numbers"):
        decode('--rdma-devices={"first": "a"}')
    with pytest.raises(StartupError, match="can't read --rdma-devices"):
        nics(decode(f"--rdma-devices={tmp_path}/gone.json"))


def test_each_device_of_a_gpu_is_checked_and_reaches_nixl(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    files = RdmaFiles(tmp_path, monkeypatch)
    for name in "abc":
        files.add_device(name)
    settings = decode('--rdma-devices={"0": "a,c"}')
    check_rdma(settings, ["nixl"])
    nixl._configure(Network().for_rank(settings, 0))
    assert os.environ["UCX_NET_DEVICES"] == "a:1,c:1"
    with pytest.raises(StartupError, match="d has no active port"):
        check_rdma(decode("--rdma-devices=a+d"), ["nixl"])


def test_every_thread_of_a_rank_starts_on_the_ranks_gpu(monkeypatch):
    """There may be no GPU here, so a thread-local stands for CUDA's current device."""
    current = threading.local()
    monkeypatch.setattr(
        torch.cuda, "set_device", lambda device: setattr(current, "gpu", device.index)
    )
    try:
        use_on_every_thread(torch.device("cuda:3"))
        with ThreadPoolExecutor() as pool:
            assert (current.gpu, pool.submit(lambda: current.gpu).result()) == (3, 3)
    finally:
        threading.setprofile(None)
