"""The check on a token that a peer sends."""

from pdmesh.v1.sampling_pb2 import Token


def is_in_vocabulary(token: Token, vocab_size: int) -> bool:
    """With the likeliest tokens and the prompt's, if it reports those."""
    if token.top and max(entry.id for entry in token.top) >= vocab_size:
        return False
    return token.id < vocab_size and all(is_in_vocabulary(t, vocab_size) for t in token.prompt)
