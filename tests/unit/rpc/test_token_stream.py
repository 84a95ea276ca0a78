"""The state machine of an answer's moves between its own call and the shared stream."""

import itertools

import pytest

from pdmesh.rpc.token_stream import IllegalMoveError, StreamMove, StreamPhase, StreamState
from pdmesh.v1.decode_pb2 import DecodeGenerateRequest

JOIN, RETURN, BREAK = StreamMove
LEGAL_HISTORIES = {
    (): StreamPhase.OWN_CALL,
    (JOIN,): StreamPhase.SHARED_STREAM,
    (JOIN, RETURN): StreamPhase.PINNED_TO_OWN_CALL,
    (JOIN, BREAK): StreamPhase.BROKEN,
}
ILLEGAL_MOVES = [
    (history, move)
    for history, move in itertools.product(LEGAL_HISTORIES, StreamMove)
    if (*history, move) not in LEGAL_HISTORIES
]


def state_after(moves):
    state = StreamState(DecodeGenerateRequest())
    for move in moves:
        assert state.allows(move)
        state.apply(move)
    return state


@pytest.mark.parametrize(("moves", "phase"), LEGAL_HISTORIES.items())
def test_an_answer_is_on_the_shared_stream_only_between_joining_and_leaving(moves, phase):
    state = state_after(moves)
    assert state.phase is phase
    assert state.is_on_shared_stream == (moves == (JOIN,))


@pytest.mark.parametrize(("moves", "illegal"), ILLEGAL_MOVES)
def test_an_illegal_stream_move_is_refused_and_changes_nothing(moves, illegal):
    state = state_after(moves)
    assert not state.allows(illegal)
    with pytest.raises(IllegalMoveError, match=f"can't {illegal.value}"):
        state.apply(illegal)
    assert state.phase is LEGAL_HISTORIES[moves]


@pytest.mark.parametrize("move", StreamMove)
def test_an_answer_with_logprobs_never_leaves_its_own_call(move):
    state = StreamState(DecodeGenerateRequest(sampling={"logprobs": 0}))
    with pytest.raises(IllegalMoveError, match="pinned to its own call"):
        state.apply(move)
    assert not state.is_on_shared_stream
