"""Fills in the sampling parameters that a request leaves out."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pdmesh.config.settings import GatewaySettings
from pdmesh.sampling.params import SamplingParams

from .request import seed_or_random

OPENAI_DEFAULTS = {"temperature": 1.0}


@dataclass(frozen=True)
class SamplingDefaults:
    values: dict[str, Any]

    @classmethod
    def read(cls, settings: GatewaySettings, folder: Path) -> Self:
        return cls(OPENAI_DEFAULTS)

    def complete(self, seed: int | None = None, **given: Any) -> SamplingParams:
        """Takes fields of `SamplingParams`, of which None stands for one that was left out."""
        chosen = {name: value for name, value in given.items() if value is not None}
        return SamplingParams(**self.values | chosen, seed=seed_or_random(seed))
