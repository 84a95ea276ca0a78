"""Adds the fallbacks that a rank has taken to those that its worker reports."""

import asyncio
from collections import Counter
from typing import Protocol

from pdmesh.rpc.ranks import Rank


class CountsFallbacks(Protocol):
    @property
    def fallbacks(self) -> Counter[str]:
        """The fallbacks, by kind, that this rank has taken since it started."""


class FallbackCollector:
    def __init__(self, rank: Rank[CountsFallbacks], worker_fallbacks: Counter[str]) -> None:
        self._rank = rank
        self._worker_fallbacks = worker_fallbacks
        self._collected: Counter[str] = Counter()

    def collect(self) -> asyncio.Future[Counter[str]]:
        """Calls may overlap and end in any order. Each fallback is still counted once."""
        call = self._rank.call(read_fallbacks)
        call.add_done_callback(self._add)
        return call

    def _add(self, call: asyncio.Future[Counter[str]]) -> None:
        if not call.cancelled():
            new = call.result() - self._collected
            self._collected.update(new)
            self._worker_fallbacks.update(new)


def read_fallbacks(target: CountsFallbacks) -> Counter[str]:
    return target.fallbacks.copy()
