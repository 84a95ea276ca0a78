"""The keys of a prefix cache. A page's key stands for all the tokens up to its end."""

import hashlib
from array import array
from collections.abc import Container, Sequence

KEY_BYTES = 16


def extend_keys(
    keys: list[bytes], tokens: Sequence[int], num_pages: int, page_size: int, salt: str
) -> list[bytes]:
    """Adds to `keys` until it has those of the tokens' first pages, and returns it."""
    for start in range(len(keys) * page_size, num_pages * page_size, page_size):
        before = keys[-1] if keys else _digest(salt.encode(), b"salt")
        keys.append(_digest(before + array("I", tokens[start : start + page_size]).tobytes(), b""))
    return keys


def _digest(data: bytes, domain: bytes) -> bytes:
    # With a domain of its own, no salt can be made to equal another tenant's prefix.
    return hashlib.blake2b(data, digest_size=KEY_BYTES, person=domain).digest()


def count_known(keys: Sequence[bytes], known: Container[bytes]) -> int:
    """How many of the first keys are known, with no gap."""
    return next((index for index, key in enumerate(keys) if key not in known), len(keys))
