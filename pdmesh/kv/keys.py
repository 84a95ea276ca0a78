"""The keys of a prefix cache. A page's key stands for all the tokens up to its end."""

import hashlib
from array import array
from collections.abc import Container, Sequence

KEY_BYTES = 16
PAGE_DOMAIN = b""
SALT_DOMAIN = b"salt"
"""Salts are hashed apart from pages, so that no salt can equal another tenant's prefix."""


def extend_keys(
    keys: list[bytes], tokens: Sequence[int], num_pages: int, page_size: int, salt: str
) -> list[bytes]:
    """Extends `keys` in place until it has a key for each of the first `num_pages` pages."""
    for start in range(len(keys) * page_size, num_pages * page_size, page_size):
        parent = keys[-1] if keys else _digest(salt.encode(), SALT_DOMAIN)
        page_tokens = array("I", tokens[start : start + page_size])
        keys.append(_digest(parent + page_tokens.tobytes(), PAGE_DOMAIN))
    return keys


def _digest(data: bytes, domain: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=KEY_BYTES, person=domain).digest()


def count_known(keys: Sequence[bytes], known: Container[bytes]) -> int:
    """Returns the length of the longest prefix of `keys` that is all in `known`."""
    return next((index for index, key in enumerate(keys) if key not in known), len(keys))
