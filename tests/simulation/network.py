"""gRPC's behaviour, in memory: ordered streams that are delayed, held up, reset and timed out."""

import asyncio
import contextlib
from collections import deque
from functools import partial

import grpc

from tests.simulation.clock import PROCESS, later

HANDOFF = "/pdmesh.v1.Prefill/Prefill"


def rpc_error(code, details, trailers=()):
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(*trailers), details)


class AbortedError(Exception):
    pass


class Network:
    def __init__(self, world):
        self.world = world
        self.servers = {}
        self.calls = {}

    def on_change(self, process):
        """The process has died, fallen silent or come back."""
        for call in list(self.calls):
            if process in (call.client, call.server):
                call.review()


class Server:
    """It stands in for RpcServer."""

    def __init__(self, network, port):
        self.server = self
        self.port = port
        self.process = PROCESS.get()
        self._network = network
        self.handlers = {}

    def add_generic_rpc_handlers(self, _):
        pass

    def add_registered_method_handlers(self, service, handlers):
        self.handlers |= {f"/{service}/{name}": handler for name, handler in handlers.items()}

    async def start(self, *_, **__):
        self._network.servers[self.port] = self

    async def set_serving(self, _):
        pass

    async def stop(self, grace_s=None):
        if self._network.servers.get(self.port) is self:
            del self._network.servers[self.port]
        for _ in range(int((grace_s or 0) * 10)):
            if any(call.server is self.process for call in self._network.calls):
                await asyncio.sleep(0.1)
        for call in list(self._network.calls):
            if call.server is self.process:
                call.end_by_server()


class Channel:
    def __init__(self, network, address, heartbeat):
        self.network = network
        self.heartbeat = heartbeat
        self.port = int(address.rpartition(":")[2])

    def _method(self, method, request_serializer, response_deserializer, **_):
        return partial(Call, self, method, request_serializer, response_deserializer)

    unary_unary = unary_stream = stream_stream = _method

    async def close(self):
        for call in list(self.network.calls):
            if call.channel is self:
                call.cancel()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.close()


class Pipe:
    """One direction of a call."""

    def __init__(self, call):
        self._call = call
        self._in_flight = deque()
        self._is_moving = False

    def send(self, deliver, *arguments):
        self._in_flight.append(partial(deliver, *arguments))
        self.move()

    def move(self):
        if self._in_flight and not self._is_moving:
            self._is_moving = True
            later(self._call.world.latency_s(self._call.client, self._call.server), self._arrive)

    def _arrive(self):
        self._is_moving = False
        if self._in_flight and not self._call.is_cut:
            self._in_flight.popleft()()
            self.move()

    def drop(self):
        self._in_flight.clear()


class Call:
    """The client's call, and the server's context."""

    def __init__(self, channel, method, serialize, parse, request, timeout=None, metadata=()):
        self.channel = channel
        self.method = method
        self.world = channel.network.world
        self._serialize = serialize
        self._parse = parse
        server = channel.network.servers.get(channel.port)
        self.client = PROCESS.get()
        self.server = server and server.process
        self._up = Pipe(self)
        self._down = Pipe(self)
        self._replies = asyncio.Queue()
        self._requests = asyncio.Queue()
        self._handler_task = self._sender = None
        self._has_ended = self._is_abandoned = False
        if server is None or self.server.is_dead or self.client.is_dead:
            later(0.001, self._end, rpc_error(grpc.StatusCode.UNAVAILABLE, "connection refused"))
            return
        if method not in server.handlers:  # The worker on this port has changed its role.
            later(0.001, self._end, rpc_error(grpc.StatusCode.UNIMPLEMENTED, "no such method"))
            return
        channel.network.calls[self] = None
        self._handler = server.handlers[method]
        self._up.send(self._start)
        if self._handler.request_streaming:
            self._sender = self.client.spawn(self._send_all(request))
        else:
            self._up.send(self._requests.put_nowait, serialize(request))
        if timeout:
            later(timeout, self._expire)
        self.review()

    # What happens to the connection.

    @property
    def is_cut(self):
        return self.client.is_cut_off or self.server.is_cut_off

    def review(self):
        random = self.world.random
        heartbeat = self.channel.heartbeat
        if self.is_cut or self.server.is_frozen:
            later(heartbeat.timeout_s + random.random() * heartbeat.interval_s, self._ping_is_due)
        elif self.client.is_dead or self.server.is_dead:
            self.reset()
        self._up.move()
        self._down.move()

    def _ping_is_due(self):
        if self.is_cut or self.server.is_frozen:
            self.reset()

    def reset(self):
        """What was in flight is lost, and each end learns of it in its own time."""
        self._up.drop()
        self._down.drop()
        if not self._is_abandoned:
            self._is_abandoned = True
            error = rpc_error(grpc.StatusCode.UNAVAILABLE, "connection reset")
            later(self.world.random.random() * 0.02, self._end, error)
        self._up.send(self._stop_handler)

    def end_by_server(self):
        """A server that stops cancels its handlers at once, however the network is."""
        self.reset()
        self._stop_handler()

    def _expire(self):
        if not self._has_ended:
            self._end(rpc_error(grpc.StatusCode.DEADLINE_EXCEEDED, "too late"))
            self._up.send(self._stop_handler)

    def _is_lost(self):
        """TCP can't lose one message, but the handoff should be safe even if it did."""
        is_lost = self.method == HANDOFF and self.world.happens("message", self.client, self.server)
        return self._is_abandoned or is_lost

    # The client's end.

    async def _send_all(self, requests):
        async for request in requests:
            if not self._is_lost():
                self._up.send(self._requests.put_nowait, self._serialize(request))
        self._up.send(self._requests.put_nowait, None)

    def _receive(self, data):
        if not self._has_ended:
            self.world.record(self.method, len(data))
            self._replies.put_nowait(self._parse(data))

    def _end(self, outcome):
        if not self._has_ended:
            self._has_ended = True
            self._replies.put_nowait(outcome)
            if self._sender:
                self._sender.cancel()

    def cancel(self):
        if self._has_ended:
            return False
        while not self._replies.empty():
            self._replies.get_nowait()
        self._end(asyncio.CancelledError())
        if self.server:
            self._up.send(self._stop_handler)
        return True

    async def read(self):
        if isinstance(reply := await self._replies.get(), BaseException):
            raise reply
        return reply

    async def __aiter__(self):
        while (reply := await self.read()) is not grpc.aio.EOF:
            yield reply

    def __await__(self):
        return self.read().__await__()

    # The server's end.

    def _start(self):
        if self in self.channel.network.calls:
            self._handler_task = self.server.spawn(self._serve())

    def _stop_handler(self):
        self.channel.network.calls.pop(self, None)
        if self._handler_task:
            self._handler_task.cancel()

    async def _incoming(self):
        while (data := await self._requests.get()) is not None:
            yield self._handler.request_deserializer(data)

    async def _serve(self):
        handler = self._handler
        outcome = grpc.aio.EOF
        behaviour = handler.unary_unary or handler.unary_stream or handler.stream_stream
        async with contextlib.aclosing(self._incoming()) as incoming:
            request = None if handler.request_streaming else await anext(incoming)
        try:
            request = self._incoming() if handler.request_streaming else request
            if (reply := await behaviour(request, self)) is not None:
                await self.write(reply)
        except AbortedError as error:
            outcome = rpc_error(*error.args)
        if not (self._is_abandoned or self.server.is_dead):
            self._down.send(self._finish, outcome)

    def _finish(self, outcome):
        self.channel.network.calls.pop(self, None)
        self._end(outcome)

    async def write(self, reply):
        if not (self._is_lost() or self.server.is_dead):
            self._down.send(self._receive, self._handler.response_serializer(reply))
        await asyncio.sleep(0)

    async def abort(self, code, details, trailers):
        raise AbortedError(code, details, trailers)

    def invocation_metadata(self):
        return ()
