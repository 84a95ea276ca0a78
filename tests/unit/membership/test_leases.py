"""Leases and loads through a real bootstrap, and a gRPC server under a burst of calls."""

import asyncio
import itertools
import threading

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub
from pdmesh.services.bootstrap import service

from pdmesh.membership.bootstrap_client import BootstrapWatcher, Registration
from pdmesh.membership.records import MAX_RECORD_BYTES
from pdmesh.rpc.credentials import ClusterCredentials
from pdmesh.rpc.options import SMALL_REQUESTS
from pdmesh.rpc.server import RpcServer
from pdmesh.v1 import bootstrap_pb2 as pb
from pdmesh.v1 import bootstrap_pb2_grpc
from pdmesh.v1.worker_pb2 import WorkerRecord, WorkerStatus
from tests.support.in_process import until


def record_of(name):
    info = {"id": name, "incarnation": name, "address": "127.0.0.1:1", "role": "ROLE_DECODE"}
    info["geometries"] = [{"page_size": 16}]
    return WorkerRecord(info=info, status={"pairings": [{"prefill_id": "p"}]})


@pytest.fixture
async def bootstrap():
    server = grpc.aio.server(options=SMALL_REQUESTS)
    bootstrap_pb2_grpc.add_BootstrapServicer_to_server(service.Bootstrap(lease_s=30), server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    async with grpc.aio.insecure_channel(address) as channel:
        yield address, bootstrap_pb2_grpc.BootstrapStub(channel)
    await server.stop(0)


async def test_a_load_reaches_only_watchers_that_ask_for_loads_and_keeps_the_pairings(bootstrap):
    address, stub = bootstrap
    load = WorkerStatus()
    records = []
    loads = []
    lease = Registration(address, ClusterCredentials(), lambda: record_of("d"), lambda: load)
    plain = BootstrapWatcher(
        address, ClusterCredentials(), lambda _, record: records.append(record)
    )
    asking = BootstrapWatcher(
        address, ClusterCredentials(), lambda *_: None, on_load=lambda _, new: loads.append(new)
    )
    tasks = [asyncio.create_task(each.run()) for each in (lease, plain, asking)]
    await until(lambda: plain.records and asking.records)
    load.requests_active = 7
    lease.report_load()
    await until(lambda: loads)
    (listed,) = (await stub.ListWorkers(pb.ListWorkersRequest())).workers
    assert (loads, records) == ([load], [record_of("d")])
    assert (listed.status.requests_active, len(listed.status.pairings)) == (7, 1)
    load.busy_s = 1  # A worker with requests reports this unasked, long before its lease is due.
    await asyncio.wait_for(until(lambda: loads[-1].busy_s), 10)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


@pytest.mark.parametrize("failing_call", [1, 2])
async def test_a_report_that_fails_is_logged_and_the_worker_registers_again(
    bootstrap, caplog, failing_call
):
    address, _ = bootstrap
    calls = itertools.count(1)

    def record():
        call = next(calls)
        if call == failing_call:
            raise RuntimeError("injected")
        return record_of("d" if call > failing_call else "before")

    lease = Registration(address, ClusterCredentials(), record, WorkerStatus)
    watcher = BootstrapWatcher(address, ClusterCredentials(), lambda *_: None)
    tasks = [asyncio.create_task(each.run()) for each in (lease, watcher)]
    await until(lambda: lease.synced.is_set() or tasks[0].done())
    lease.report_record()
    await until(lambda: "d" in watcher.records or tasks[0].done())
    assert "d" in watcher.records
    assert "RuntimeError: injected" in caplog.text
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def test_a_larger_mesh_is_asked_for_its_loads_less_often(bootstrap):
    _, stub = bootstrap
    calls = [stub.Register() for _ in range(20)]
    for count, call in enumerate(calls, 1):
        await call.write(pb.RegisterRequest(worker=record_of(str(count))))
        rate = count / (await call.read()).load_interval_s
        assert service.LOADS_PER_S / 2 <= rate <= service.LOADS_PER_S


async def test_the_largest_record_passes_through_the_bootstraps_small_flow_control_window(
    bootstrap,
):
    _, stub = bootstrap
    record = record_of("d")
    call = stub.Register()
    record.info.served_model_name = "m" * (MAX_RECORD_BYTES - 100)
    await call.write(pb.RegisterRequest(worker=record))
    await call.read()
    assert (await stub.ListWorkers(pb.ListWorkersRequest())).workers == [record]


async def test_a_load_with_pairings_is_refused(bootstrap):
    _, stub = bootstrap
    call = stub.Register()
    await call.write(pb.RegisterRequest(worker=record_of("d")))
    await call.read()
    await call.write(pb.RegisterRequest(load=record_of("d").status))
    assert "load: must have no pairings" in await call.details()


async def test_a_burst_of_calls_waits_its_turn_and_is_not_cancelled():
    rpc = RpcServer.for_cluster("127.0.0.1", 0, ClusterCredentials())
    await rpc.start()

    def burst():
        with ClusterCredentials().blocking_channel(f"127.0.0.1:{rpc.port}") as channel:
            check = HealthStub(channel).Check
            calls = [check.future(HealthCheckRequest()) for _ in range(3500)]
            sent.set()
            return {call.code() for call in calls}

    sent = threading.Event()
    codes = asyncio.get_running_loop().run_in_executor(None, burst)
    sent.wait(60)  # The event loop takes up none of the calls meanwhile.
    assert await codes == {grpc.StatusCode.OK}
    await rpc.stop()
