"""Serves one role's HTTP and gRPC calls with no pdmesh code: bare_calls.py ROLE PORT [NEXT_PORT].

control.py uses it to show what the libraries alone cost. The messages stand for those of a
two-token answer.
"""

import sys
from collections.abc import AsyncIterator

import grpc
import uvicorn
import uvloop
from starlette.types import Receive, Scope, Send

SERVICE = "Bare"
MESSAGE = bytes(64)
Context = grpc.aio.ServicerContext[bytes, bytes]


async def serve(port: int, name: str, handler: object) -> None:
    server = grpc.aio.server()
    server.add_registered_method_handlers(SERVICE, {name: handler})
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


async def prefill(port: int) -> None:
    async def hand_off(requests: AsyncIterator[bytes], context: Context) -> None:
        await anext(requests)
        await context.write(MESSAGE)  # The first token.
        await context.write(MESSAGE)  # The chunk.
        await anext(requests)
        await context.write(MESSAGE)  # The confirmation.

    await serve(port, "Prefill", grpc.stream_stream_rpc_method_handler(hand_off))


async def decode(port: int, next_port: int | None = None) -> None:
    """Without a prefill server's port, the role is aggregated."""
    channel = grpc.aio.insecure_channel(f"127.0.0.1:{next_port}")
    hand_off = channel.stream_stream(f"/{SERVICE}/Prefill")

    async def generate(_: bytes, context: Context) -> None:
        if next_port is not None:
            call = hand_off(wait_for_ready=True)
            await call.write(MESSAGE)
            await context.write(await call.read())  # The first token is forwarded.
            await call.write(await call.read())  # The chunk is acknowledged.
            await call.read()  # The confirmation.
            await call.done_writing()
        else:
            await context.write(MESSAGE)
        await context.write(MESSAGE)

    await serve(port, "Generate", grpc.unary_stream_rpc_method_handler(generate))


async def gateway(port: int, next_port: int) -> None:
    channel = grpc.aio.insecure_channel(f"127.0.0.1:{next_port}")
    generate = channel.unary_stream(f"/{SERVICE}/Generate")

    async def app(_: Scope, receive: Receive, send: Send) -> None:
        request = await receive()
        call = generate(request["body"], wait_for_ready=True)
        first = await call.read()
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": first, "more_body": True})
        await send({"type": "http.response.body", "body": await call.read()})
        call.cancel()

    config = uvicorn.Config(app, port=port, lifespan="off", log_level="error", proxy_headers=False)
    await uvicorn.Server(config).serve()


ROLES = {"gateway": gateway, "decode": decode, "prefill": prefill}

if __name__ == "__main__":
    role, *ports = sys.argv[1:]
    uvloop.run(ROLES[role](*map(int, ports)))
