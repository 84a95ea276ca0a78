"""Loads a layer's routed experts together."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Expert = TypeVar("Expert")

LOADING_THREADS = 8
"""Loading waits for the file system and for page faults, so it gains from more threads than the
rank has cores. Each thread holds a copy of one expert."""


def load_experts(load: Callable[[int], Expert], expert_ids: Iterable[int]) -> dict[int, Expert]:
    """Calls `load` for several experts at once."""
    expert_ids = list(expert_ids)
    with ThreadPoolExecutor(LOADING_THREADS, "load-experts") as threads:
        return dict(zip(expert_ids, threads.map(load, expert_ids), strict=True))
