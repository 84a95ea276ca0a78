"""How a step takes a grammar's masks: how long it waits for them, and in what form."""

import numpy as np
from numpy.typing import NDArray

MIN_WAIT_S = 0.003
WAIT_SHARE = 0.25


def mask_wait_s(last_step_s: float) -> float:
    """Returns how long the next step may wait for the masks of ordinary grammars.

    Without a wait, their answers would sit out every second step.
    """
    return max(MIN_WAIT_S, WAIT_SHARE * last_step_s)


def unpack_mask(mask: bytes, vocab_size: int) -> NDArray[np.bool_]:
    bits = np.frombuffer(mask, np.uint8)
    return np.unpackbits(bits, count=vocab_size, bitorder="little").view(np.bool_)
