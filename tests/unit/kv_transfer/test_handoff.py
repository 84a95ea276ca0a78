import random
from collections import deque

import numpy as np
import pytest

from pdmesh.kv.geometry import CacheGroup, Geometry, GroupKind, KvDtype, Layout
from pdmesh.kv_transfer.plan.pool_plan import PoolPlan
from pdmesh.kv_transfer.plan.transfer_plan import TransferPlan
from pdmesh.kv_transfer.protocol.receiver import Receiver, Timeouts
from pdmesh.kv_transfer.protocol.sender import Sender, checked_from_tokens
from pdmesh.kv_transfer.protocol.states import HandoffError, Phase
from pdmesh.v1.prefill_pb2 import PrefillRequest, PrefillResponse
from pdmesh.v1.sampling_pb2 import Token

STATE = CacheGroup(1, 1, 4, 0, kind=GroupKind.STATE, dtype=KvDtype.FLOAT32)
GROUPS = (CacheGroup(1, 1, 1, 1), CacheGroup(2, 1, 1, 1, window=6), STATE)
PAGES = [list(range(10))]
TOKEN = Token(id=5)
FIRST_TOKEN = PrefillResponse(first_token=TOKEN)
CONFIRMATION = PrefillResponse(confirmation={})
TIMEOUTS = Timeouts(peer_s=600, read_s=30)


def plan_of(groups, **terms):
    ranks = (Geometry(4, Layout.NHD, KvDtype.FLOAT32, groups),)
    return TransferPlan(
        tuple(PoolPlan(ranks, ranks, pool, chunk_pages=2, **terms) for pool in range(len(groups)))
    )


PLAN = plan_of(GROUPS[:1])
HYBRID = plan_of(GROUPS)


def sender_of(num_tokens, from_token=0):
    return Sender(PLAN, PAGES, num_tokens, [from_token], hold_timeout_s=60)


def receiver_of(num_tokens, plan=PLAN):
    return Receiver(plan, PAGES, num_tokens, [0], 100, TIMEOUTS, now=0)


def chunk(start, end, count=None, pool=0):
    pages = range(count or -(-end // 4) - start // 4)
    return PrefillResponse(
        chunk={"start_token": start, "end_token": end, "pages": pages, "pool": pool}
    )


def announce(sender, end, token=None, now=0):
    """Returns what the sender says once the tokens before `end` are computed."""
    messages = sender.on_computed(end, token, now)
    while ready := sender.next_chunk():
        messages += sender.announce(ready, now)
    return messages


def ack(end):
    return PrefillRequest(read={"end_token": end})


@pytest.mark.parametrize("seed", range(200))
def test_in_any_order_of_events_each_page_is_read_once_after_it_is_written(seed):
    rng = random.Random(seed)
    num_tokens = rng.randint(1, 40)
    source, destination = ([rng.sample(range(10), 10) for _ in GROUPS] for _ in range(2))
    firsts = [rng.randint(0, num_tokens) // 4 * 4, max(0, num_tokens - 5) // 4 * 4, 0]
    sender = Sender(HYBRID, source, num_tokens, firsts, hold_timeout_s=60)
    receiver = Receiver(HYBRID, destination, num_tokens, firsts, 100, TIMEOUTS, now=0)
    # Each byte of a token's slot holds the token's number, and of a state the last token's.
    # Reads add, so that a repeat shows.
    remote, local = ([np.zeros((10, 4, width), int) for width in (8, 16, 4)] for _ in "ab")
    to_decode = deque()
    to_prefill = deque()
    computed = 0
    tokens = []
    while receiver.phase is Phase.OPEN:
        event = rng.randrange(4)
        if event == 0 and computed < num_tokens:
            start = computed
            computed = min(num_tokens, computed + rng.randint(1, 11))
            for at in range(start, computed):
                for memory, pages in zip(remote[:2], source, strict=False):
                    memory[pages[at // 4], at % 4] = at + 1
            remote[2][source[2][0]] = computed
            to_decode += announce(sender, computed, TOKEN if computed == num_tokens else None, 0)
        elif event == 1 and to_prefill:
            to_decode += sender.on_message(to_prefill.popleft(), 0)
        elif event == 2 and to_decode:
            tokens.append(receiver.on_message(to_decode.popleft(), 0))
        elif event == 3 and (receiver.reading or receiver.start_read(0)):
            (read,) = receiver.reading
            pool_plan = HYBRID.pool_plans[read.pool]
            r = pool_plan.ranges(pool_plan.routes[0], read)
            into = local[r.local_region].reshape(-1)
            out_of = remote[r.remote_region].reshape(-1)
            for at, to, n in zip(r.remote_offsets, r.local_offsets, r.lengths, strict=True):
                into[to : to + n] += out_of[at : at + n]
            to_prefill.append(receiver.on_read_end(None, 0))
    assert sender.phase is receiver.phase is Phase.CONFIRMED
    assert [token for token in tokens if token] == [TOKEN]
    for memory, pages, first in zip(local[:2], destination, firsts, strict=False):
        expected = [at + 1 if first <= at < num_tokens else 0 for at in range(40)]
        assert (expected == memory[pages].reshape(40, -1).T).all()
    assert (local[2][destination[2][0]] == num_tokens).all()


def test_cached_pages_are_announced_before_any_step():
    sender = sender_of(30)
    assert sender.on_cached(8) == [PrefillResponse(cached_tokens=8)]
    assert sender.next_chunk().end == 8


@pytest.mark.parametrize("from_tokens", [[3, 24, 0], [32, 24, 0], [0, 20, 0], [0, 24, 4], [0, 24]])
def test_a_sender_refuses_to_start_where_no_decode_worker_would(from_tokens):
    assert checked_from_tokens(HYBRID, 30, []) == [0, 24, 0]
    with pytest.raises(HandoffError, match="from_tokens"):
        checked_from_tokens(HYBRID, 30, from_tokens)


def test_a_chunk_is_announced_before_the_prompt_is_finished():
    (message,) = announce(sender_of(30), 10)
    assert (message.chunk.start_token, message.chunk.end_token) == (0, 8)


def test_only_the_wanted_pages_are_announced():
    sender = sender_of(14, from_token=8)
    assert announce(sender, 8) == []
    assert list(announce(sender, 14)[0].chunk.pages) == [2, 3]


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
        [chunk(0, 8, count=3)],
        [chunk(0, 8, pool=1)],
        [PrefillResponse(cached_tokens=10)],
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
    late = receiver_of(10)
    failed = receiver_of(10)
    for receiver in (late, failed):
        receiver.on_message(chunk(0, 8), now=0)
        receiver.start_read(now=1)
    with pytest.raises(HandoffError, match="transfer_timeout_s"):
        late.check(now=31)
    assert late.reading[0].destination_pages == [0, 1]
    with pytest.raises(HandoffError, match="a read failed: reset"):
        failed.on_read_end("reset", now=2)
    assert not failed.reading


def staged_chunk(start, end, pool=0):
    return PrefillResponse(chunk={"start_token": start, "end_token": end, "pool": pool})


@pytest.mark.parametrize(
    ("staged", "messages", "num_started"),
    [
        (True, [staged_chunk(0, 4), staged_chunk(4, 8), staged_chunk(8, 10)], 2),
        (True, [staged_chunk(0, 4), staged_chunk(0, 4, pool=1)], 1),
        (False, [chunk(0, 4), chunk(4, 8)], 1),
    ],
)
def test_only_a_staged_chunk_of_the_same_pool_is_read_ahead(staged, messages, num_started):
    plan = plan_of(GROUPS[:2], staged=staged)
    receiver = Receiver(plan, PAGES * 2, 10, [0, 0], 100, TIMEOUTS, now=0)
    for message in messages:
        receiver.on_message(message, now=0)
        receiver.start_read(now=0)
    assert len(receiver.reading) == num_started
    assert receiver.on_read_end(None, now=0) == ack(4)
    assert receiver.start_read(now=0).end == messages[-1].chunk.end_token


def test_a_reads_timeout_runs_from_the_end_of_the_read_before_it():
    receiver = receiver_of(10, plan_of(GROUPS[:1], staged=True))
    for now, message in enumerate([staged_chunk(0, 4), staged_chunk(4, 8)]):
        receiver.on_message(message, now)
        receiver.start_read(now)
    assert receiver.deadline == 30
    receiver.on_read_end(None, now=20)
    assert receiver.deadline == 50


def test_a_chunk_without_its_agreed_checksums_is_refused():
    receiver = receiver_of(10, plan_of(GROUPS[:1], checksums=True))
    with pytest.raises(HandoffError, match="against the agreement"):
        receiver.on_message(chunk(0, 8), now=0)


def test_a_silent_sender_is_given_up():
    receiver = receiver_of(10)
    receiver.check(now=599)
    with pytest.raises(HandoffError, match="handoff_timeout_s"):
        receiver.check(now=600)
