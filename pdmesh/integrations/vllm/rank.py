"""pdmesh's part of one of vLLM's ranks: its transfer agent."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch

from pdmesh.errors import StartupError
from pdmesh.integrations.vllm.cache import CacheDescription
from pdmesh.integrations.vllm.pages import VllmPages
from pdmesh.kv_transfer.agent import TransferAgent
from pdmesh.kv_transfer.transport.base import TransportConfig


class RankDescription(NamedTuple):
    cache: CacheDescription
    back_end: str
    has_opaque_states: bool


class VllmRank:
    """Its methods block, and run on threads beside vLLM's. `describe` and `open` come first."""

    def __init__(self, rank: int, probe: Callable[[], tuple[RankDescription, VllmPages]]) -> None:
        """A refusal is kept for `describe`, since vLLM would bury it under its own tracebacks."""
        self._rank = rank
        self._refusal = None
        self.fallbacks: Counter[str] = Counter()
        try:
            self._description, self._pages = probe()
        except StartupError as error:
            self._refusal = error

    def describe(self) -> RankDescription:
        if self._refusal:
            raise self._refusal
        return self._description

    def open(self, config: TransportConfig) -> list[str]:
        """Registers the staging buffer, and returns the transports that may work."""
        if self._pages.device.type == "cuda":
            torch.cuda.set_device(self._pages.device)
        self.agent = TransferAgent(self._rank, self._pages, config, self.fallbacks)
        return self.agent.transports.names

    def zero_blocks(self, block_ids: list[int]) -> None:
        self._pages.zero_blocks(block_ids)
