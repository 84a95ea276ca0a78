"""The `pdmesh` commands, against real processes."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import socket

import psutil
import pytest

from pdmesh.runtime.cores import this_machine
from tests.support import tiny
from tests.support.hub import MODEL, Hub, commit_of
from tests.support.needs import quick
from tests.support.processes import Cluster, Up, borrowed_threads, eventually, has_ended, run_cli


def test_status_shows_workers_and_pairs(mesh):
    mesh.post("/flush_cache")
    result = run_cli("status", "--url", mesh.url)
    assert result.returncode == 0
    assert "tiny: ready" in result.stdout
    assert "prefill-0 -> decode-0: agreed" in result.stdout
    workers = json.loads(run_cli("status", "--json", "--url", mesh.url).stdout)["workers"]
    assert [(worker["id"], worker["state"], worker["pages_cached"]) for worker in workers] == [
        ("prefill-0", "ready", 0),
        ("decode-0", "ready", 0),
    ]


def test_chat_prints_the_answer(mesh):
    question = {"messages": [{"role": "user", "content": "hello"}], "temperature": 0}
    reply = mesh.post("/v1/chat/completions", **question, max_tokens=9).json()
    options = ["--url", mesh.url, "--temperature=0", "--max-tokens=9"]
    expected = reply["choices"][0]["message"]["content"].replace("\r", "\n") + "\n"
    assert run_cli("chat", "hello", *options).stdout == expected
    assert run_cli("chat", *options, input="hello\n").stdout == expected


def test_bench_sends_the_workload_that_it_was_given(mesh):
    before = mesh.workers()["prefill-0"]["prompt_tokens_computed"]
    shape = ["--requests=5", "--concurrency=2", "--input-len=30", "--output-len=7"]
    result = run_cli("bench", "serve", "--url", mesh.url, *shape, "--vocab-size=300", "--json")
    figures = json.loads(result.stdout)
    assert figures["output_tokens_per_s"] * figures["duration_s"] == pytest.approx(35)
    assert mesh.workers()["prefill-0"]["prompt_tokens_computed"] - before == 16 + 5 * 30
    table = run_cli("bench", "serve", "--url", mesh.url, *shape, "--vocab-size=300").stdout
    assert "median TTFT, s" in table
    assert "median ITL, ms" in table


@pytest.mark.slow
def test_bench_transfer_moves_every_case_and_counts_its_ranges():
    options = [
        "--cache=small",
        "--tokens=100",
        "--runs=1",
        "--transport=grpc",
        "--slices",
        "--json",
    ]
    cases = {
        c["case"]: c for c in json.loads(run_cli("bench", "transfer", *options).stdout)["cases"]
    }
    assert [name for name, case in cases.items() if not case["staged"]] == [
        "matching",
        "TP 4 to 1, slices",
        "TP 1 to 4, slices",
    ]
    assert cases["TP 4 to 1"]["ranges"] == 4
    # There is a range for each token, each layer, K and V, and each rank.
    assert cases["TP 4 to 1, slices"]["ranges"] == 112 * 8 * 2 * 4


def test_up_gives_each_worker_its_own_cores_and_only_workers_load_torch(mesh):
    workers = mesh.workers().values()
    if this_machine().num_threads > 1:
        assert sum(worker["num_threads"] for worker in workers) == this_machine().num_threads
    if len(this_machine().cores) == this_machine().num_threads > 1:
        assert not set.intersection(*(os.sched_getaffinity(worker["pid"]) for worker in workers))
    with_torch = []
    for process in mesh.children():
        with contextlib.suppress(psutil.NoSuchProcess):  # It may exit after it has been listed.
            if any("libtorch" in region.path for region in process.memory_maps()):
                with_torch.append(process.pid)
    assert sorted(with_torch) == sorted(worker["pid"] for worker in workers)


@pytest.mark.skipif(this_machine().num_threads < 2, reason="needs a core for each worker")
def test_each_worker_has_threads_on_the_others_cores(mesh):
    for own, other in itertools.permutations(mesh.workers().values()):
        threads = borrowed_threads(own["pid"])
        assert len(threads) == other["num_threads"]
        assert all(os.sched_getaffinity(t) == os.sched_getaffinity(other["pid"]) for t in threads)


def test_workers_run_at_a_lower_priority_than_the_gateway(mesh):
    ours = os.nice(0)
    workers = {worker["pid"] for worker in mesh.workers().values()}
    for process in psutil.Process(mesh.popen.pid).children():
        assert process.nice() == (min(19, ours + 10) if process.pid in workers else ours)
        assert os.getsid(process.pid) == os.getsid(0)  # Niceness counts only within a session.
        assert os.getpgid(process.pid) == process.pid


@pytest.mark.parametrize(
    "number", quick([signal.SIGINT, signal.SIGTERM, signal.SIGKILL], signal.SIGINT)
)
def test_up_leaves_nothing_behind(model, number):
    with Up(model, "--transport=grpc") as mesh:
        children = mesh.children()
        stream = mesh.request(tiny.prompt_of(9), 4000, stream=True)
        mesh.send(number)
        assert mesh.wait() == (-number if number == signal.SIGKILL else 0)
        stream.close()
        assert "Traceback" not in mesh.output
    assert len(children) == 4
    timeout_s = 5 if number == signal.SIGKILL else 0
    eventually(lambda: all(map(has_ended, children)), timeout_s=timeout_s)


def test_up_restarts_a_worker_that_dies(model, reference):
    with Up(model, "--transport=grpc") as mesh:
        first = mesh.workers()["decode-0"]
        os.kill(first["pid"], signal.SIGKILL)
        eventually(lambda: not mesh.is_ready(), timeout_s=5)
        eventually(mesh.is_ready)
        assert mesh.workers()["decode-0"]["incarnation"] != first["incarnation"]
        assert mesh.tokens([5, 6], 4) == reference.greedy([5, 6], 4)


@pytest.mark.slow
def test_up_serves_a_revision_from_the_hub_with_settings_as_flags(model, reference, tmp_path):
    hub = Hub({"v2": model})  # Without a main branch, a process that ignores the revision fails.
    environ = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    flags = ["--model-revision", "v2", "--served-model-name", "tiny", "--max-model-len", "99"]
    with Up(MODEL, "--transport=grpc", *flags, env=environ) as mesh:
        assert mesh.tokens([5, 6], 4) == reference.greedy([5, 6], 4)
        assert {worker["context_length"] for worker in mesh.workers().values()} == {99}
    hub.stop()
    assert [path.name for path in tmp_path.glob("*/snapshots/*")] == [commit_of("v2")]


def test_up_with_mismatched_sides_exits_with_the_reason(model):
    result = run_cli(
        "up",
        "--model",
        model,
        "--port=0",
        "--set=decode.page_size=64",
        "--set=prefill.kv_conversion=refuse",
    )
    assert result.returncode == 3
    assert "dst_page_size: 16 on prefill-0, 64 on decode-0; set --page-size" in result.stderr
    assert "pdmesh is ready" not in result.stdout


@pytest.mark.slow
def test_a_common_mistake_gets_one_line(model, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    (other / "config.json").write_text('{"architectures": ["BertModel"]}')
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    with socket.create_server(("127.0.0.1", 0)) as taken, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = taken.getsockname()[1]
        nowhere = f"127.0.0.1:{closed.getsockname()[1]}"
        for arguments, message in [
            (["up", "--model", model, "--port", port], f"127.0.0.1:{port}: the port is in use"),
            (["gateway", "--port", port], "the port is in use"),
            (["bootstrap", "--port", port], "the port is in use"),
            (["up", "--port=0", "--model=nobody/nothing"], "can't load model nobody/nothing"),
            (["up", "--port=0", "--model", other], "its architecture is BertModel"),
            (["up", "--transport=pigeon"], "--transport is 'pigeon'"),
            (["prefill", "--transport=fake"], "that is for decode workers only"),
            (["decode", "--rdma-devices=none_0"], "none_0 has no active port"),
            (["decode", "--rdma-gid-index=3", "--transport=grpc"], "needs an RDMA device"),
            (["decode", "--page-size=0"], "--page-size is '0'"),
            (["status", "--url", nowhere], "nothing answers at"),
        ]:
            result = run_cli(*arguments, env=offline)
            assert result.returncode != 0
            (line,) = (result.stdout + result.stderr).splitlines()
            assert message in line


def test_a_crash_in_native_code_logs_where_the_process_was(model):
    with Cluster(model) as cluster:
        process = cluster.bootstrap()
        process.send(signal.SIGABRT)
        assert process.wait() == -signal.SIGABRT
        assert "in run_service" in process.output
