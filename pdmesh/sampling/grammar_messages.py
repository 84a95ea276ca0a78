"""What a service and one of its grammar helpers tell each other.

The service sends one `Compile`, and then any number of `Job`s. It receives the helper's process id,
then a `Reply` to each message in turn, and a `Death` when the helper has ended.
"""

from typing import NamedTuple

MAX_MASK_CPU_S = 1.0
MAX_GROWTH_BYTES = 128 << 20
"""The most memory that compiling a grammar, or computing one mask, may add to a helper."""
MAX_STACK_BYTES = 8 << 20
TOKEN_TYPE = "I"
LENGTH_BYTES = 4
"""Each message to the service has its length before it, in big-endian order."""


class Compile(NamedTuple):
    grammar: str
    max_cpu_s: float


class Job(NamedTuple):
    """Asks which tokens may follow an answer, and which may follow each of its draft tokens."""

    key: int
    """Identifies the answer. The helper keeps a matcher for it, to go on from at its next job."""
    answer: bytes
    """An array of TOKEN_TYPE."""
    draft_tokens: tuple[int, ...]


class Forget(NamedTuple):
    """An answer has ended. This message has no reply."""

    key: int


class Reply(NamedTuple):
    masks: list[bytes]
    """A mask has a bit for each token. The masks end at a draft token that is not allowed."""
    error: str
    num_computed: int
    """How many of the masks were not already known."""
    cpu_s: float
    num_bytes: int
    """The CPU time and the memory that the helper has taken since it started."""


class Death(NamedTuple):
    exit_code: int
    """It is the negated signal, if a signal ended the helper."""
