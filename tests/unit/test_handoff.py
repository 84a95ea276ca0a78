import random
from collections import deque
from dataclasses import replace

import numpy as np
import pytest

from pdmesh.handoff.receiver import Receiver, Timeouts
from pdmesh.handoff.sender import Sender
from pdmesh.handoff.states import HandoffError, Phase
from pdmesh.kv.geometry import CacheGroup, Geometry, KvDtype, Layout
from pdmesh.kv.plan import Plan
from pdmesh.v1.prefill_pb2 import PrefillRequest, PrefillResponse
from pdmesh.v1.sampling_pb2 import Token

GROUPS = (CacheGroup(1, 1, 1, 1), CacheGroup(2, 1, 1, 1, window=3))
GEOMETRY = Geometry(4, Layout.NHD, KvDtype.FLOAT32, GROUPS)
PLAN = Plan((GEOMETRY,), (GEOMETRY,), piece_pages=2)
PAGES = [list(range(10))] * 2
TOKEN = Token(id=5)
FIRST_TOKEN, CONFIRMATION = PrefillResponse(first_token=TOKEN), PrefillResponse(confirmation={})


def sender_of(num_tokens, pages=PAGES, from_token=0):
    return Sender(PLAN, pages, num_tokens, from_token, hold_timeout_s=60)


def receiver_of(num_tokens, pages=PAGES):
    return Receiver(PLAN, pages, num_tokens, 100, Timeouts(peer_s=600, read_s=30), now=0)


def chunk(start, end, counts=None):
    counts = counts or [GEOMETRY.pages_for(end) - start // 4] * 2
    groups = [{"pages": range(count)} for count in counts]
    return PrefillResponse(chunk={"start_token": start, "end_token": end, "groups": groups})


def announce(sender, end, token=None, now=0):
    """What the sender says once the tokens before `end` are computed."""
    messages = sender.on_computed(end, token, now)
    while piece := sender.next_piece():
        messages += sender.announce(piece, now)
    return messages


def ack(end):
    return PrefillRequest(read={"end_token": end})


@pytest.mark.parametrize("seed", range(200))
def test_in_any_order_of_events_each_page_is_read_once_after_it_is_written(seed):
    rng = random.Random(seed)
    num_tokens = rng.randint(1, 40)
    source, destination = ([rng.sample(range(10), 10) for _ in GROUPS] for _ in range(2))
    sender, receiver = sender_of(num_tokens, source), receiver_of(num_tokens, destination)
    # Each byte of a token's slot holds the token's number. Reads add, so that a repeat shows.
    remote, local = (
        [np.zeros((10, 4, GEOMETRY.page_bytes(g) // 4), int) for g in GROUPS] for _ in "ab"
    )
    to_decode, to_prefill, computed, tokens = deque(), deque(), 0, []
    while receiver.phase is Phase.OPEN:
        event = rng.randrange(4)
        if event == 0 and computed < num_tokens:
            start, computed = computed, min(num_tokens, computed + rng.randint(1, 11))
            for at in range(start, computed):
                for memory, pages in zip(remote, source, strict=True):
                    memory[pages[at // 4], at % 4] = at + 1
            to_decode += announce(sender, computed, TOKEN if computed == num_tokens else None, 0)
        elif event == 1 and to_prefill:
            to_decode += sender.on_message(to_prefill.popleft(), 0)
        elif event == 2 and to_decode:
            tokens.append(receiver.on_message(to_decode.popleft(), 0))
        elif event == 3 and (read := receiver.reading or receiver.start_read(0)):
            for r in (PLAN.ranges(route, read) for route in PLAN.routes):
                into, out_of = (
                    local[r.local_region].reshape(-1),
                    remote[r.remote_region].reshape(-1),
                )
                for at, to, n in zip(r.remote_offsets, r.local_offsets, r.lengths, strict=True):
                    into[to : to + n] += out_of[at : at + n]
            to_prefill.append(receiver.on_read_end(None, 0))
    assert sender.phase is receiver.phase is Phase.CONFIRMED
    assert [token for token in tokens if token] == [TOKEN]
    for memory, pages in zip(local, destination, strict=True):
        expected = [at + 1 if at < num_tokens else 0 for at in range(40)]
        assert (expected == memory[pages].reshape(40, -1).T).all()


def test_a_chunk_is_announced_before_the_prompt_is_finished():
    (message,) = announce(sender_of(30), 10)
    assert (message.chunk.start_token, message.chunk.end_token) == (0, 8)


def test_only_the_wanted_pages_are_announced():
    sender = sender_of(14, from_token=8)
    assert announce(sender, 8) == []
    assert list(announce(sender, 14)[0].chunk.groups[0].pages) == [2, 3]
    with pytest.raises(HandoffError, match="kv_from_token"):
        sender_of(14, from_token=3)


def test_past_its_hold_deadline_a_sender_never_confirms():
    sender = sender_of(4)
    assert sender.deadline is None
    announce(sender, 4, TOKEN, now=100)
    with pytest.raises(HandoffError, match="hold_timeout_s"):
        sender.on_message(ack(4), now=160)
    with pytest.raises(HandoffError, match="already ended"):
        sender.on_message(ack(4), now=101)


def test_a_reader_that_makes_progress_keeps_its_hold():
    sender = sender_of(8)
    announce(sender, 4, None, now=0)
    announce(sender, 8, TOKEN, now=50)
    assert sender.deadline == 60
    assert sender.on_message(ack(4), now=59) == []
    assert sender.on_message(ack(8), now=118) == [CONFIRMATION]


@pytest.mark.parametrize("message", [ack(3), PrefillRequest(), PrefillRequest(open={})])
def test_a_sender_refuses_a_message_out_of_turn(message):
    sender = sender_of(4)
    announce(sender, 4, TOKEN, now=0)
    with pytest.raises(HandoffError):
        sender.on_message(message, now=0)
    assert sender.phase is Phase.FAILED


@pytest.mark.parametrize(
    "messages",
    [
        [chunk(4, 8)],
        [chunk(0, 4), chunk(0, 4)],
        [chunk(0, 6)],
        [chunk(0, 12)],
        [chunk(0, 8, counts=[2, 3])],
        [chunk(0, 8, counts=[2])],
        [chunk(0, 10)],
        [FIRST_TOKEN, FIRST_TOKEN],
        [PrefillResponse(first_token={"id": 100})],
        [FIRST_TOKEN, CONFIRMATION],
        [chunk(0, 8), chunk(8, 10), FIRST_TOKEN, CONFIRMATION],
        [PrefillResponse()],
    ],
)
def test_a_receiver_refuses_what_an_honest_sender_would_not_say(messages):
    receiver = receiver_of(10)
    for message in messages[:-1]:
        receiver.on_message(message, now=0)
    with pytest.raises(HandoffError):
        receiver.on_message(messages[-1], now=0)
    assert receiver.start_read(now=0) is None


def test_a_read_that_times_out_is_still_at_risk_and_one_that_failed_is_not():
    late, failed = receiver_of(10), receiver_of(10)
    for receiver in (late, failed):
        receiver.on_message(chunk(0, 8), now=0)
        receiver.start_read(now=1)
    with pytest.raises(HandoffError, match="transfer_timeout_s"):
        late.check(now=31)
    assert late.reading.destination_pages == [[0, 1], [0, 1]]
    with pytest.raises(HandoffError, match="a read failed: reset"):
        failed.on_read_end("reset", now=2)
    assert failed.reading is None


def test_a_chunk_without_its_agreed_checksums_is_refused():
    receiver = Receiver(replace(PLAN, checksums=True), PAGES, 10, 100, Timeouts(1, 1), now=0)
    with pytest.raises(HandoffError, match="against the agreement"):
        receiver.on_message(chunk(0, 8), now=0)


def test_a_silent_sender_is_given_up():
    receiver = receiver_of(10)
    receiver.check(now=599)
    with pytest.raises(HandoffError, match="handoff_timeout_s"):
        receiver.check(now=600)
