"""`/mesh` and `pdmesh status` show each worker's engine, and `status` cuts nothing short."""

import pytest
from pdmesh.gateway.http.worker_reports import describe_workers
from pdmesh.gateway.routing.load_table import LoadTable
from pdmesh.gateway.routing.workers import WorkerState
from rich.console import Console

from pdmesh.cli.status_view import mesh_view
from pdmesh.membership.registry import RemoteWorker
from pdmesh.rpc.credentials import ClusterCredentials
from pdmesh.v1.worker_pb2 import (
    FEATURE_MIN_P,
    FEATURE_SEED,
    ROLE_DECODE,
    WORKER_STATE_READY,
    WorkerRecord,
)

ENGINE_FIELDS = ("engine", "engine_version", "missing_features")
FEATURE_OF_A_LATER_VERSION = 99
ADDRESS = "127.0.0.1:18102"


def worker(name, **info):
    record = WorkerRecord(
        info={"id": name, "role": ROLE_DECODE, "address": ADDRESS, "served_model_name": "m"} | info
    )
    return WorkerState(name, RemoteWorker(record, ClusterCredentials()), LoadTable())


@pytest.fixture
async def reports():
    missing = [FEATURE_MIN_P, FEATURE_OF_A_LATER_VERSION, FEATURE_SEED]
    vllm = worker("decode-1", engine="vllm", engine_version="1.2.3", missing_features=missing)
    return await describe_workers([worker("decode-0"), vllm])


def status_lines(reports, width):
    mesh = {"model": "m", "grpc": "", "bootstrap": "", "workers": reports}
    console = Console(width=width, color_system=None)
    with console.capture() as capture:
        console.print(mesh_view(mesh, None, width))
    return [" ".join(line.split()) for line in capture.get().splitlines()]


def test_mesh_names_each_engine_and_takes_a_record_without_one_for_pdmesh(reports):
    assert [[report[name] for name in ENGINE_FIELDS] for report in reports] == [
        ["pdmesh", "", ["min_tokens"]],
        ["vllm", "1.2.3", ["seed", "min_p", "min_tokens", "99"]],
    ]


def test_status_shows_each_workers_engine(reports):
    lines = status_lines(reports, 80)
    assert f"decode-0 decode starting {ADDRESS} pdmesh m -" in lines
    assert f"decode-1 decode starting {ADDRESS} vllm m -" in lines
    assert lines[-2:] == [
        "decode-1 runs vllm 1.2.3",
        "decode-1 gets no requests that need: seed, min_p, min_tokens, 99",
    ]


def test_status_reads_a_gateway_that_reports_no_engines(reports):
    older = {name: value for name, value in reports[0].items() if name not in ENGINE_FIELDS}
    assert f"decode-0 decode starting {ADDRESS} pdmesh m -" in status_lines([older], 80)


@pytest.mark.parametrize("width", [60, 80, 120])
async def test_status_cuts_no_id_address_model_or_figure_short(width):
    long = {
        "id": "llama-decode-7d9f8c6b5d-x2k4q",
        "address": "[2001:db8::1234:5678]:18102",
        "served_model_name": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "revision": "2026-06-01",
    }
    (report,) = await describe_workers([worker("", **long)])
    report |= {"pages_in_use": 123456, "pages_total": 654321, "prompt_tokens_computed": 10**12}
    words = " ".join(status_lines([report], width)).split()
    assert {*long.values(), "123456/654321", str(10**12)} <= set(words)


async def test_a_worker_that_leaves_while_the_mesh_is_described_is_unreachable():
    leaving = worker("decode-0")
    leaving.remote.record.status.state = WORKER_STATE_READY
    await leaving.remote.close()
    (report,) = await describe_workers([leaving])
    assert report["state"] == "unreachable"
