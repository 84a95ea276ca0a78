"""How a failover stream follows an answer's moves, against a scripted decode worker."""

import asyncio
from types import SimpleNamespace

import pytest
from opentelemetry.trace import INVALID_SPAN
from pdmesh.gateway.routing.router import Router
from pdmesh.gateway.streaming import failover, token_stream
from pdmesh.gateway.streaming.shared_prompt import SharedPrompt
from pdmesh.gateway.telemetry.metrics import Metrics, ModelMetrics
from pdmesh.gateway.telemetry.timelines import Timeline

from pdmesh.config.settings import GatewaySettings
from pdmesh.errors import RequestError
from pdmesh.membership.registry import RemoteWorker
from pdmesh.rpc.credentials import ClusterCredentials
from pdmesh.v1.decode_pb2 import DecodeGenerateRequest, DecodeGenerateResponse, FollowResponse
from pdmesh.v1.sampling_pb2 import FINISH_REASON_STOP
from pdmesh.v1.worker_pb2 import ROLE_DECODE, WORKER_STATE_READY, WorkerRecord

RETURNING = FollowResponse(slots=[0, 0], token_ids=[2, 3], returned=[0])
NOT_RETURNING = FollowResponse(slots=[0, 0], token_ids=[2, 3])


def reply(token_id, **fields):
    return DecodeGenerateResponse(token={"id": token_id}, **fields)


JOINING = reply(1, continues_on_feed=True)
LAST = reply(4, finish_reason=FINISH_REASON_STOP)


class ScriptedWorker:
    """Stands in for a decode worker's stub. Its shared stream overtakes the answer's own call."""

    def __init__(self, replies, shared_message):
        self._replies = iter(replies)
        self._shared_message = shared_message

    async def Follow(self, request):
        yield self._shared_message

    def Generate(self, request, metadata):
        return SimpleNamespace(read=self._read, cancel=lambda: True)

    async def _read(self):
        await asyncio.sleep(0)
        return next(self._replies)


def stream_from(monkeypatch, worker, prompt=None, **request):
    """The stream has no retries, so losing the worker ends it."""
    monkeypatch.setattr(failover, "DecodeStub", lambda _: worker)
    monkeypatch.setattr(token_stream, "DecodeStub", lambda _: worker)
    monkeypatch.setattr(ClusterCredentials, "channel", lambda *_, **__: None)
    settings = GatewaySettings(model="m", max_retries=0)
    info = {
        "id": "d",
        "incarnation": "d",
        "address": "127.0.0.1:1",
        "role": ROLE_DECODE,
        "served_model_name": "m",
        "context_length": 99,
    }
    record = WorkerRecord(info=info, status={"state": WORKER_STATE_READY})
    remote = RemoteWorker(record, ClusterCredentials())
    remote.is_reachable = True
    router = Router(settings, tokenizer_digest="")
    router.on_worker("d", remote)
    request = DecodeGenerateRequest(max_tokens=9, **request)
    timeline = Timeline(ModelMetrics(Metrics(), "m"))
    prompt = prompt or SharedPrompt([0])
    return failover.FailoverStream(router, settings, request, prompt, 10, INVALID_SPAN, timeline)


async def read_into(token_ids, stream):
    async for each in stream.tokens():
        token_ids.append(each.token.id)


async def test_tokens_keep_their_order_when_the_shared_stream_overtakes_the_call(monkeypatch):
    token_ids = []
    await read_into(token_ids, stream_from(monkeypatch, ScriptedWorker([JOINING, LAST], RETURNING)))
    assert token_ids == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("replies", "shared_message", "request_", "delivered", "reason"),
    [
        ([JOINING, LAST], NOT_RETURNING, {}, [1, 2, 3], "its shared stream broke off"),
        ([JOINING, JOINING, LAST], RETURNING, {}, [1, 2, 3], "can't join the shared stream"),
        ([JOINING, LAST], RETURNING, {"sampling": {"logprobs": 0}}, [], "can't join"),
    ],
    ids=["breaks off", "joins twice", "joins despite logprobs"],
)
async def test_a_broken_stream_or_an_illegal_move_counts_as_a_lost_worker(
    monkeypatch, caplog, replies, shared_message, request_, delivered, reason
):
    stream = stream_from(monkeypatch, ScriptedWorker(replies, shared_message), **request_)
    token_ids = []
    with pytest.raises(RequestError, match="max_retries"):
        await read_into(token_ids, stream)
    assert token_ids == delivered
    assert reason in caplog.text


async def test_a_choice_whose_sibling_has_begun_waits_out_an_outage_that_refuses_a_new_request(
    monkeypatch,
):
    def unlucky_stream(prompt):
        """Its worker is out of reach until the event loop's next turn."""
        stream = stream_from(monkeypatch, ScriptedWorker([LAST], RETURNING), prompt)
        router = stream._router
        remote = router.workers["d"].remote

        def set_reachable(is_reachable):
            remote.is_reachable = is_reachable
            router.on_worker("d", remote)

        set_reachable(False)
        asyncio.get_running_loop().call_soon(set_reachable, True)
        return stream

    prompt = SharedPrompt([0])
    with pytest.raises(RequestError, match="no decode worker"):
        await read_into([], unlucky_stream(prompt))
    await read_into([], stream_from(monkeypatch, ScriptedWorker([LAST], RETURNING), prompt))
    token_ids = []
    await read_into(token_ids, unlucky_stream(prompt))
    assert token_ids == [4]
