"""Both ends of a feed, joined in memory. The simulation takes them through faults."""

import asyncio
from types import SimpleNamespace

import pytest
from pdmesh.gateway import feed as gateway
from pdmesh.services.decode import feeds as worker

from pdmesh.errors import RequestError
from pdmesh.v1.decode_pb2 import DecodeGenerateRequest, DecodeGenerateResponse, FollowResponse


def outlet(feeds, slot, sent, **request):
    async def write(reply):
        sent.append(reply.continues_on_feed)

    request = DecodeGenerateRequest(**{"feed": "f", "feed_slot": slot} | request)
    return worker.Outlet(feeds, request, write)


async def emit(outlet, token_id):
    if not outlet.offer(token_id):
        await outlet.send(DecodeGenerateResponse(), only_tokens_follow=True)


async def drained(feed):
    messages = []

    async def send(message):
        messages.append(message)

    feed.end()
    await feed.run(send)
    return messages


async def test_many_answers_share_one_message_and_return_to_their_calls():
    feeds, sent = worker.Feeds(), []
    with feeds.opened("f") as feed:
        outlets = [outlet(feeds, slot, sent) for slot in (7, 8)]
        for token_id in (1, 2, 3):
            for each in outlets:
                await emit(each, token_id)
        outlets[0].leave_feed()
        expected = FollowResponse(slots=[7, 8, 7, 8], token_ids=[2, 2, 3, 3], returned=[7])
        assert await drained(feed) == [expected]
    assert sent == [True, True]


@pytest.mark.parametrize("request_", [{"feed": "unknown"}, {"sampling": {"logprobs": 0}}])
async def test_without_a_feed_or_with_logprobs_every_token_stays_on_the_call(request_):
    feeds, sent = worker.Feeds(), []
    with feeds.opened("f"):
        own = outlet(feeds, 0, sent, **request_)
        for token_id in (1, 2, 3):
            await emit(own, token_id)
    assert sent == [False] * 3


async def test_a_feed_that_is_not_read_is_bounded(monkeypatch):
    monkeypatch.setattr(worker, "MAX_UNSENT_TOKENS", 2)
    feeds, sent = worker.Feeds(), []
    with feeds.opened("f") as feed:
        own = outlet(feeds, 0, sent)
        for token_id in range(6):
            await emit(own, token_id)
        assert await drained(feed) == [FollowResponse(slots=[0, 0], token_ids=[1, 2], returned=[0])]
        with pytest.raises(RequestError, match="must be new"), feeds.opened("f"):
            pass
    assert sent == [True, False, False, False]


@pytest.mark.parametrize(
    ("news", "expected", "is_whole"),
    [
        ({"slots": [0, 9, 0], "token_ids": [4, 5, 6], "returned": [0]}, [4, 6], True),
        ({"slots": [0], "token_ids": [4]}, [4], False),
        ({"slots": [0] * 4, "token_ids": [1, 2, 3, 4], "returned": [0]}, [1, 2, 3], False),
        ({"slots": [0, 0], "token_ids": [4], "returned": [0]}, [], False),
    ],
    ids=["returned", "broken off", "too many", "malformed"],
)
async def test_the_gateway_knows_whether_any_token_is_missing(
    monkeypatch, news, expected, is_whole
):
    async def follow(_):
        await asyncio.sleep(0)
        yield FollowResponse(**news)

    monkeypatch.setattr(gateway, "DecodeStub", lambda _: SimpleNamespace(Follow=follow))
    with gateway.Feed(None).slot(max_tokens=3) as slot:
        found = []
        while (token_id := await slot.next()) is not None:
            found.append(token_id)
    assert (found, slot.is_whole) == (expected, is_whole)


def fed_by(monkeypatch):
    messages = asyncio.Queue()

    async def follow(_):
        while True:
            yield await messages.get()

    monkeypatch.setattr(gateway, "DecodeStub", lambda _: SimpleNamespace(Follow=follow))
    monkeypatch.setattr(gateway, "LARGE_MESSAGE_TOKENS", 2)
    return gateway.Feed(None), messages


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


@pytest.mark.parametrize(("slots", "waits"), [([0], False), ([0, 9], True)])
async def test_only_a_large_message_waits_for_those_behind_it(monkeypatch, slots, waits):
    feed, messages = fed_by(monkeypatch)
    timers = []

    def call_later(_, wake):
        timers.append(wake)
        return wake

    with feed.slot(max_tokens=9) as slot, monkeypatch.context() as patch:
        patch.setattr(asyncio.get_running_loop(), "call_later", call_later)
        reader = asyncio.create_task(slot.next())
        await settle()
        for token_id in (4, 5):
            messages.put_nowait(FollowResponse(slots=slots, token_ids=[token_id] * len(slots)))
            await settle()
        assert (reader.done(), len(timers)) == (not waits, waits)
        for wake in timers:
            wake()
        assert (await reader, list(slot.token_ids)) == (4, [5])


async def test_a_reader_that_took_its_token_early_waits_for_the_next(monkeypatch):
    feed, messages = fed_by(monkeypatch)
    with feed.slot(max_tokens=9) as slot:
        messages.put_nowait(FollowResponse(slots=[0, 9], token_ids=[4, 4]))
        await settle()
        assert await slot.next() == 4
        reader = asyncio.create_task(slot.next())
        await asyncio.sleep(5 * gateway.LINGER_S)
        messages.put_nowait(FollowResponse(slots=[0, 9], token_ids=[5, 5]))
        assert await reader == 5
