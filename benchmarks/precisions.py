"""pdmesh's precisions, and the GGUF types of the same width that each is compared with."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Precision:
    name: str
    gguf_types: tuple[str, ...]
    settings: dict[str, str] = field(default_factory=dict)

    @property
    def options(self) -> list[str]:
        """The settings, as options of `pdmesh up`."""
        return [f"--set=workers.{key}={value}" for key, value in self.settings.items()]


IN_INTEGERS = {"dtype": "bfloat16", "activation_dtype": "int8"}
DEFAULT = Precision("default", ("F16", "BF16"))
BFLOAT16 = Precision("bfloat16", ("F16", "BF16"), {"dtype": "bfloat16"})
EIGHT_BIT = Precision("8-bit", ("Q8_0",), IN_INTEGERS | {"weight_dtype": "int8"})
FOUR_BIT = Precision("4-bit", ("Q4_0",), IN_INTEGERS | {"weight_dtype": "int4"})
PRECISIONS = [DEFAULT, BFLOAT16, EIGHT_BIT, FOUR_BIT]


def gguf(peers_dir: Path, model: str, gguf_type: str) -> str:
    return str(peers_dir / f"{Path(model).name}-{gguf_type}.gguf")
