"""Where an answer's tokens travel, as a state machine that both ends share. It does no I/O.

A gRPC message costs far more than a token in it. So the middle of an answer leaves the request's
own call (`Decode.Generate`) for the gateway's shared stream (`Decode.Follow`, which the proto calls
a feed), where one message has a step's tokens for many answers.

                       JOIN                        RETURN
    start ─▶ OWN_CALL ──────▶ SHARED_STREAM ──────────────────▶ PINNED_TO_OWN_CALL ◀─ start, with
                                    │                                                 logprobs
                                    └────── BREAK ────────────▶ BROKEN

The decode worker announces each move on the path that the answer is leaving, after the last token
there. The gateway applies a move only when it has read that far. So tokens keep their order,
although either path can overtake the other.
"""

import enum

from pdmesh.v1.decode_pb2 import DecodeGenerateRequest


class StreamPhase(enum.Enum):
    OWN_CALL = "on its own call"
    SHARED_STREAM = "on the shared stream"
    PINNED_TO_OWN_CALL = "pinned to its own call"
    """The answer has returned, or it needs logprobs, which the shared stream doesn't carry."""
    BROKEN = "broken"
    """Tokens may be missing, so the gateway must resume the answer in a new call."""


class StreamMove(enum.Enum):
    JOIN = "join the shared stream"
    """A reply on the answer's own call has `continues_on_feed`."""
    RETURN = "return to its own call"
    """A message on the shared stream lists the answer in `returned`."""
    BREAK = "lose the shared stream"
    """The shared stream ended or broke the protocol. Only the gateway makes this move."""


TRANSITIONS = {
    (StreamPhase.OWN_CALL, StreamMove.JOIN): StreamPhase.SHARED_STREAM,
    (StreamPhase.SHARED_STREAM, StreamMove.RETURN): StreamPhase.PINNED_TO_OWN_CALL,
    (StreamPhase.SHARED_STREAM, StreamMove.BREAK): StreamPhase.BROKEN,
}


class IllegalMoveError(Exception):
    """The move is not in `TRANSITIONS` for the answer's phase."""


class StreamState:
    """One end's view of one `Decode.Generate` call."""

    def __init__(self, request: DecodeGenerateRequest) -> None:
        needs_logprobs = request.sampling.HasField("logprobs")
        self.phase = StreamPhase.PINNED_TO_OWN_CALL if needs_logprobs else StreamPhase.OWN_CALL
        self.is_on_shared_stream = False
        """This follows from `phase`. It is a plain attribute because every token reads it."""

    def allows(self, move: StreamMove) -> bool:
        return (self.phase, move) in TRANSITIONS

    def apply(self, move: StreamMove) -> None:
        if not self.allows(move):
            raise IllegalMoveError(f"an answer that is {self.phase.value} can't {move.value}")
        self.phase = TRANSITIONS[self.phase, move]
        self.is_on_shared_stream = self.phase is StreamPhase.SHARED_STREAM
