"""`/mesh` and `pdmesh status` show each worker's engine."""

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
    record = WorkerRecord(info={"id": name, "role": ROLE_DECODE, "address": ADDRESS, **info})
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


@pytest.mark.parametrize("width", [80, 120])
def test_status_shows_the_engine_after_the_other_columns_and_cuts_none_short(reports, width):
    lines = status_lines(reports, width)
    assert f"decode-0 starting {ADDRESS} 0 0/0 0 0 0 bytes pdmesh" in lines
    assert f"decode-1 starting {ADDRESS} 0 0/0 0 0 0 bytes vllm" in lines
    assert lines[-2:] == [
        "decode-1 runs vllm 1.2.3",
        "decode-1 gets no requests that need: seed, min_p, min_tokens, 99",
    ]


def test_status_reads_a_gateway_that_reports_no_engines(reports):
    older = {name: value for name, value in reports[0].items() if name not in ENGINE_FIELDS}
    assert status_lines([older], 80)[-1].endswith(" pdmesh")


async def test_a_worker_that_leaves_while_the_mesh_is_described_is_unreachable():
    leaving = worker("decode-0")
    leaving.remote.record.status.state = WORKER_STATE_READY
    await leaving.remote.close()
    (report,) = await describe_workers([leaving])
    assert report["state"] == "unreachable"
