"""Fills in the sampling parameters that a request leaves out."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel, Field, ValidationError

from pdmesh.checkpoint.files import read_json
from pdmesh.errors import RequestError, StartupError
from pdmesh.sampling.params import SamplingParams

from .request import seed_or_random

if TYPE_CHECKING:  # The background process would take a tenth of a second longer to start.
    from pdmesh.config.settings import GatewaySettings

log = logging.getLogger(__name__)

OPENAI_DEFAULTS = {"temperature": 1.0}
CONFIG_NAME = "generation_config.json"


class _GenerationConfig(BaseModel):
    """`do_sample` is left out, as in vLLM and SGLang. So is `max_new_tokens`, as in SGLang."""

    temperature: float | None = None
    top_k: int | None = Field(None, ge=-1, lt=2**32)
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None


@dataclass(frozen=True)
class SamplingDefaults:
    values: dict[str, Any]

    @classmethod
    def read(cls, settings: "GatewaySettings", folder: Path) -> Self:
        values = _read_config(folder / CONFIG_NAME) if settings.sampling_defaults == "model" else {}
        if values:
            taken = ", ".join(f"{name}={value}" for name, value in values.items())
            source = f"{taken}, from {CONFIG_NAME} (sampling_defaults=openai ignores it)"
        else:
            source = "OpenAI's"
        log.info("%s: the sampling defaults are %s", settings.model_name, source)
        return cls(OPENAI_DEFAULTS | values)

    def complete(self, seed: int | None = None, **given: Any) -> SamplingParams:
        """Takes fields of `SamplingParams`, of which None stands for one that was left out."""
        values = self.values | {name: value for name, value in given.items() if value is not None}
        if values.get("top_k") == -1:
            values["top_k"] = 0
        if values.get("top_p") == 0:  # The smallest nucleus is the likeliest token alone.
            values |= {"top_p": 1.0, "top_k": 1}
        return SamplingParams(**values, seed=seed_or_random(seed))


def _read_config(path: Path) -> dict[str, Any]:
    try:
        values = _GenerationConfig.model_validate(read_json(path)).model_dump(exclude_none=True)
        SamplingDefaults(values).complete()
    except ValidationError as error:
        problem = error.errors()[0]
        reason = f"{problem['loc'][0]}: {problem['msg'].lower()}, and is {problem['input']!r}"
    except RequestError as error:
        reason = str(error)
    else:
        return values
    raise StartupError(f"{path} has a bad {reason}. Correct it, or set sampling_defaults=openai")
