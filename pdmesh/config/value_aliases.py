"""vLLM's and SGLang's names for the values of settings, where they differ from pdmesh's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema


@dataclass(frozen=True, eq=False)
class ValueAliases:
    """In a setting's annotation, it makes the setting take each alias as the choice beside it."""

    choices: Mapping[str, str]

    def resolve(self, value: object) -> object:
        """Letter case is ignored, and a dash counts as an underscore."""
        if not isinstance(value, str):
            return value
        name = value.lower().replace("-", "_")
        return name if name in self.choices.values() else self.choices.get(name, value)

    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        return core_schema.no_info_before_validator_function(self.resolve, handler(source))


DTYPE_ALIASES = ValueAliases(
    dict.fromkeys(["half", "fp16"], "float16")
    | dict.fromkeys(["float", "fp32"], "float32")
    | {"bf16": "bfloat16"}
)
KV_DTYPE_ALIASES = ValueAliases({**DTYPE_ALIASES.choices, "fp8": "fp8_e4m3"})
MODEL_IMPL_ALIASES = ValueAliases(
    dict.fromkeys(["pdmesh", "sglang", "vllm"], "native") | {"transformers": "transformers"}
)
SPECULATION_ALIASES = ValueAliases({"mtp": "nextn", "ngram": "ngram"})
"""SGLang writes these in capitals."""
