"""Writes and reads the signatures of thinking blocks, which prove nothing and are never checked.

Clients replay only the blocks that have a signature. If a client asks not to be shown a thought,
the signature carries the thought to the next turn, since the gateway stores nothing.
"""

import base64

PLAIN_SIGNATURE = "pdmesh"
CARRIER_PREFIX = "pdmesh:"


def signature_with(thought: str) -> str:
    return CARRIER_PREFIX + base64.b64encode(thought.encode()).decode()


def thought_in(signature: str) -> str:
    """Returns "" for a signature that carries no thought, such as one that Anthropic wrote."""
    if not signature.startswith(CARRIER_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(CARRIER_PREFIX), validate=True).decode()
    except ValueError:
        raise ValueError("its signature has been changed; send the block back as it came") from None
