"""Validates a token that a peer sends."""

from pdmesh.v1.sampling_pb2 import Token


def is_in_vocabulary(token: Token, vocab_size: int) -> bool:
    """Also checks the top logprobs and the prompt tokens that the token reports."""
    if token.top and max(other.id for other in token.top) >= vocab_size:
        return False
    return token.id < vocab_size and all(is_in_vocabulary(t, vocab_size) for t in token.prompt)
