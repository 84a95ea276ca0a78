"""Both ends of a shared stream, in memory. The simulation takes them through faults."""

import asyncio
from types import SimpleNamespace

import pytest
from pdmesh.gateway.streaming import token_stream as gateway
from pdmesh.services.decode import token_stream as worker

from pdmesh.errors import RequestError
from pdmesh.rpc.token_stream import StreamMove
from pdmesh.v1.decode_pb2 import DecodeGenerateRequest, DecodeGenerateResponse, FollowResponse

RETURN = StreamMove.RETURN
BREAK = StreamMove.BREAK


def sender_for(streams, slot, sent, **request):
    """For each reply on the answer's own call, `sent` gets whether it announced a move."""

    async def write(reply):
        sent.append(reply.continues_on_feed)

    request = DecodeGenerateRequest(**{"feed": "f", "feed_slot": slot} | request)
    return worker.TokenSender(streams, request, write)


async def emit(sender, token_id):
    if not sender.offer(token_id):
        await sender.send(DecodeGenerateResponse(), only_tokens_follow=True)


async def drained(stream):
    messages = []

    async def send(message):
        messages.append(message)

    stream.end()
    await stream.run(send)
    return messages


async def test_many_answers_share_one_message_and_return_to_their_calls():
    streams = worker.SharedStreams()
    sent = []
    with streams.opened("f") as stream:
        senders = [sender_for(streams, slot, sent) for slot in (7, 8)]
        for token_id in (1, 2, 3):
            for each in senders:
                await emit(each, token_id)
        senders[0].leave_shared_stream()
        expected = FollowResponse(slots=[7, 8, 7, 8], token_ids=[2, 2, 3, 3], returned=[7])
        assert await drained(stream) == [expected]
    assert sent == [True, True]


@pytest.mark.parametrize("request_", [{"feed": "unknown"}, {"sampling": {"logprobs": 0}}])
async def test_without_a_shared_stream_or_with_logprobs_tokens_stay_on_their_call(request_):
    streams = worker.SharedStreams()
    sent = []
    with streams.opened("f"):
        sender = sender_for(streams, 0, sent, **request_)
        for token_id in (1, 2, 3):
            await emit(sender, token_id)
    assert sent == [False] * 3


async def test_a_shared_stream_that_is_not_read_is_bounded(monkeypatch):
    monkeypatch.setattr(worker, "MAX_UNSENT_TOKENS", 2)
    streams = worker.SharedStreams()
    sent = []
    with streams.opened("f") as stream:
        sender = sender_for(streams, 0, sent)
        for token_id in range(6):
            await emit(sender, token_id)
        assert await drained(stream) == [
            FollowResponse(slots=[0, 0], token_ids=[1, 2], returned=[0])
        ]
        with pytest.raises(RequestError, match="must be new"), streams.opened("f"):
            pass
    assert sent == [True, False, False, False]


async def test_an_answer_that_has_returned_never_joins_the_shared_stream_again():
    streams = worker.SharedStreams()
    sent = []
    with streams.opened("f") as stream:
        sender = sender_for(streams, 0, sent)
        await emit(sender, 1)
        await sender.send(DecodeGenerateResponse(failed_prefill="p"))
        await emit(sender, 2)
        sender.leave_shared_stream()
        assert await drained(stream) == [FollowResponse(returned=[0])]
    assert sent == [True, False, False]


@pytest.mark.parametrize(
    ("message", "expected", "closing_move"),
    [
        ({"slots": [0, 9, 0], "token_ids": [4, 5, 6], "returned": [0]}, [4, 6], RETURN),
        ({"slots": [0], "token_ids": [4]}, [4], BREAK),
        ({"slots": [0] * 4, "token_ids": [1, 2, 3, 4], "returned": [0]}, [1, 2, 3], BREAK),
        ({"slots": [0, 0], "token_ids": [4], "returned": [0]}, [], BREAK),
    ],
    ids=["returned", "broken off", "too many", "malformed"],
)
async def test_the_gateway_knows_whether_any_token_is_missing(
    monkeypatch, message, expected, closing_move
):
    async def follow(_):
        await asyncio.sleep(0)
        yield FollowResponse(**message)

    monkeypatch.setattr(gateway, "DecodeStub", lambda _: SimpleNamespace(Follow=follow))
    with gateway.SharedStreamReader(None).inbox(max_tokens=3) as inbox:
        found = []
        while (token_id := await inbox.next()) is not None:
            found.append(token_id)
    assert (found, inbox.closing_move) == (expected, closing_move)


def reader_with_queue(monkeypatch):
    messages = asyncio.Queue()

    async def follow(_):
        while True:
            yield await messages.get()

    monkeypatch.setattr(gateway, "DecodeStub", lambda _: SimpleNamespace(Follow=follow))
    monkeypatch.setattr(gateway, "LARGE_MESSAGE_TOKENS", 2)
    return gateway.SharedStreamReader(None), messages


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


@pytest.mark.parametrize(("slots", "waits"), [([0], False), ([0, 9], True)])
async def test_only_a_large_message_waits_for_those_behind_it(monkeypatch, slots, waits):
    stream, messages = reader_with_queue(monkeypatch)
    timers = []

    def call_later(_, wake):
        timers.append(wake)
        return wake

    with stream.inbox(max_tokens=9) as inbox, monkeypatch.context() as patch:
        patch.setattr(asyncio.get_running_loop(), "call_later", call_later)
        reader = asyncio.create_task(inbox.next())
        await settle()
        for token_id in (4, 5):
            messages.put_nowait(FollowResponse(slots=slots, token_ids=[token_id] * len(slots)))
            await settle()
        assert (reader.done(), len(timers)) == (not waits, 1 if waits else 0)
        for wake in timers:
            wake()
        assert (await reader, list(inbox.token_ids)) == (4, [5])


async def test_a_reader_that_took_its_token_early_waits_for_the_next(monkeypatch):
    stream, messages = reader_with_queue(monkeypatch)
    with stream.inbox(max_tokens=9) as inbox:
        messages.put_nowait(FollowResponse(slots=[0, 9], token_ids=[4, 4]))
        await settle()
        assert await inbox.next() == 4
        reader = asyncio.create_task(inbox.next())
        await asyncio.sleep(5 * gateway.LINGER_S)
        messages.put_nowait(FollowResponse(slots=[0, 9], token_ids=[5, 5]))
        assert await reader == 5
