"""Which of a handler's failures a gRPC server logs."""

import asyncio

import grpc
from grpc._cython.cygrpc import ExecuteBatchError

from pdmesh.rpc.auth import ApiKeys
from pdmesh.rpc.server import RpcServer


async def call_a_handler_that_raises(error):
    has_raised = asyncio.Event()

    async def handler(request, context):
        has_raised.set()
        raise error

    rpc = RpcServer("127.0.0.1", 0, ApiKeys(), None)
    methods = {"Call": grpc.unary_stream_rpc_method_handler(handler)}
    rpc.server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Test", methods)])
    await rpc.start()
    async with grpc.aio.insecure_channel(f"127.0.0.1:{rpc.port}") as channel:
        call = channel.unary_stream("/Test/Call")(b"")
        await has_raised.wait()
        call.cancel()
    await rpc.stop()


async def test_a_send_that_loses_the_race_with_a_cancellation_is_not_logged(caplog):
    await call_a_handler_that_raises(ExecuteBatchError('Failed "execute_batch": (SendStatus,)'))
    assert caplog.records == []


async def test_a_send_that_grpc_refuses_to_start_is_logged(caplog):
    await call_a_handler_that_raises(ExecuteBatchError("Failed grpc_call_start_batch: 8"))
    assert "Failed grpc_call_start_batch" in caplog.text


async def test_a_fault_in_a_handler_is_logged(caplog):
    await call_a_handler_that_raises(KeyError("page"))
    assert "KeyError" in caplog.text
