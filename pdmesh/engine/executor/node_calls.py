"""The calls that a worker's first node may make on the ranks of its other nodes.

Only the methods in these tables can be named. Their signatures say how the arguments and the
result are encoded, so nothing is pickled between nodes.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, get_type_hints

from pdmesh.engine.executor.other_node_rank import OtherNodeRank
from pdmesh.engine.executor.rank_worker import RankWorker
from pdmesh.errors import RestartError, StartupError
from pdmesh.kv_transfer.agent import TransferAgent
from pdmesh.kv_transfer.agent_client import call_agent, pack
from pdmesh.kv_transfer.interface import TransferRank
from pdmesh.kv_transfer.plan.pool_plan import PoolPlan
from pdmesh.kv_transfer.transport.base import TransportError
from pdmesh.rpc.codec import Codec
from pdmesh.rpc.node_server import OtherNode
from pdmesh.rpc.rank_fallbacks import read_fallbacks
from pdmesh.rpc.ranks import Rank, RankCall
from pdmesh.v1.nodes_pb2 import RankCalls, RankResult

log = logging.getLogger(__name__)

RANK_METHODS: Sequence[Callable[..., object]] = (
    OtherNodeRank.fingerprint_copy,
    OtherNodeRank.load_copy,
    OtherNodeRank.open_own_kv_cache,
    RankWorker.memory,
    RankWorker.warm_up,
    RankWorker.take_role,
    RankWorker.step_from_changes,
    read_fallbacks,
    pack,
)
AGENT_METHODS: Sequence[Callable[..., object]] = [
    getattr(TransferAgent, name) for name in vars(TransferRank) if not name.startswith("_")
]
"""These are the calls of a handoff, which `AgentClient` makes through `call_agent`."""
ERRORS = {kind.__name__: kind for kind in (StartupError, RestartError, TransportError)}
"""Callers act on these. Any other error arrives as a RuntimeError."""
MAX_CACHED_PLANS = 256


class _Method:
    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function
        hints = get_type_hints(function)
        self.result: Codec[Any] = Codec(hints.pop("return"))
        hints.pop("target", None)  # A function has this parameter where a method has `self`.
        self.encoders: list[Callable[[Any], bytes]] = []
        self.decoders: list[Callable[[bytes], object]] = []
        for kind in hints.values():
            codec = Codec(kind)
            # A plan comes with every chunk. Each end converts it once, and keeps its caches.
            cached = lru_cache(MAX_CACHED_PLANS) if kind is PoolPlan else lambda convert: convert
            self.encoders.append(cached(codec.encode))
            self.decoders.append(cached(codec.decode))


METHODS = {each.__qualname__: _Method(each) for each in (*RANK_METHODS, *AGENT_METHODS)}


class RemoteRank(Rank[OtherNodeRank]):
    """The first node's end."""

    def __init__(self, node: OtherNode, index: int) -> None:
        self._node = node
        self._index = index

    def submit(self, call: RankCall) -> asyncio.Future[Any]:
        function: Any = call.function
        arguments: Any = call.arguments
        if function is call_agent:
            function, arguments = arguments
        name = function.__qualname__
        method = METHODS[name]
        encoded = [encode(each) for encode, each in zip(method.encoders, arguments, strict=True)]
        reply = self._node.call(self._index, name, encoded, call.in_order)
        return asyncio.ensure_future(self._decode(method, reply))

    async def _decode(self, method: _Method, reply: asyncio.Future[RankResult]) -> object:
        result = await reply
        if result.error:
            kind = ERRORS.get(result.error, RuntimeError)
            raise kind(f"on {self._node.name}, {result.error_message}")
        return method.result.decode(result.value)


def start_calls(
    ranks: Mapping[int, Rank[OtherNodeRank]], calls: RankCalls, reply: Callable[[RankResult], None]
) -> None:
    """The other node's end."""
    try:
        call = _decode_call(calls)
    except ValueError as error:
        for call_id in calls.ids.values():
            reply(_failure(call_id, error))
        return
    result_codec = METHODS[calls.method].result

    def on_done(call_id: int, done: asyncio.Future[Any]) -> None:
        try:
            reply(RankResult(id=call_id, value=result_codec.encode(done.result())))
        except Exception as error:  # noqa: BLE001 - the first node raises it
            reply(_failure(call_id, error))

    for index, call_id in calls.ids.items():
        ranks[index].submit(call).add_done_callback(partial(on_done, call_id))


def _decode_call(calls: RankCalls) -> RankCall:
    method = METHODS.get(calls.method)
    if method is None:
        raise ValueError(f"no rank offers {calls.method[:80]!r}")
    encoded = zip(method.decoders, calls.arguments, strict=True)
    arguments = tuple(decode(each) for decode, each in encoded)
    if method.function in AGENT_METHODS:
        return RankCall(call_agent, (method.function, arguments), calls.in_order)
    return RankCall(method.function, arguments, calls.in_order)


def _failure(call_id: int, error: Exception) -> RankResult:
    for name, kind in ERRORS.items():
        if isinstance(error, kind):
            return RankResult(id=call_id, error=name, error_message=str(error))
    log.error("a call from node 0 failed", exc_info=error)
    message = f"{type(error).__name__}: {error}"
    return RankResult(id=call_id, error=RuntimeError.__name__, error_message=message)
