"""Computes a prompt's prefix-cache keys without holding up the event loop."""

import asyncio
import time
from collections.abc import Sequence

from pdmesh.kv.keys import extend_keys

SLICE_PAGES = 256
"""Hashing this many pages takes a fraction of a millisecond."""


async def hash_prompt(tokens: Sequence[int], page_size: int, salt: str) -> list[bytes]:
    """Returns the key of each whole page. A long prompt is hashed on another thread."""
    num_pages = len(tokens) // page_size
    if num_pages <= SLICE_PAGES:
        return extend_keys([], tokens, num_pages, page_size, salt)

    def hash_in_slices() -> list[bytes]:
        keys: list[bytes] = []
        while len(keys) < num_pages:
            extend_keys(keys, tokens, min(len(keys) + SLICE_PAGES, num_pages), page_size, salt)
            time.sleep(0)  # This offers the GIL to the event loop.
        return keys

    return await asyncio.to_thread(hash_in_slices)
