"""The instruction sets of the native kernels, and the products that they compute in."""

import importlib
import importlib.util
from dataclasses import dataclass
from enum import IntEnum
from types import ModuleType

import torch


class Product(IntEnum):
    """The values of `Product` in csrc/simd.h. Those of one type all give the same bits."""

    IN_FLOAT32 = 0
    IN_BFLOAT16 = 1
    IN_BFLOAT16_PAIRS = 2
    IN_INT8 = 3
    IN_INT8_DIRECTLY = 4


@dataclass(frozen=True)
class Precision:
    """The types that the inputs of matrix products are rounded to. All else is float32."""

    dtype: torch.dtype = torch.float32
    int8_activations: bool = False
    """Layers with integer weights round their inputs to int8, and not to `dtype`."""


FLOAT32 = Precision()


@dataclass(frozen=True)
class InstructionSet:
    build: str
    """setup.py compiles the kernels once for each width of vector."""
    has_int8_dot: bool = False
    has_bfloat16_dot: bool = False

    @property
    def module_name(self) -> str:
        return f"pdmesh.kernels.cpu._{self.build}"

    def load(self) -> ModuleType:
        return importlib.import_module(self.module_name)

    def suits(self, precision: Precision) -> bool:
        """Whether the precision uses the newest instructions here, or a plainer set will do."""
        if self.has_bfloat16_dot:
            return precision.dtype is torch.bfloat16
        return precision.int8_activations or not self.has_int8_dot

    def float_product(self, precision: Precision, on_bfloat16: bool) -> Product:
        """`on_bfloat16` tells whether the other factor is stored in bfloat16."""
        if precision.dtype is torch.float32:
            return Product.IN_FLOAT32
        has_pairs = on_bfloat16 and self.has_bfloat16_dot
        return Product.IN_BFLOAT16_PAIRS if has_pairs else Product.IN_BFLOAT16

    @property
    def int8_product(self) -> Product:
        return Product.IN_INT8_DIRECTLY if self.has_int8_dot else Product.IN_INT8


PORTABLE = "portable"
INSTRUCTION_SETS = {
    "avx512_bf16": InstructionSet("avx512", has_int8_dot=True, has_bfloat16_dot=True),
    "avx512_vnni": InstructionSet("avx512", has_int8_dot=True),
    "avx512": InstructionSet("avx512"),
    "avx_vnni": InstructionSet("avx2", has_int8_dot=True),
    "avx2": InstructionSet("avx2"),
    "neon_dot": InstructionSet(PORTABLE, has_int8_dot=True),
    PORTABLE: InstructionSet(PORTABLE),
}


def instruction_sets() -> list[str]:
    """Returns the instruction sets whose builds are installed and that this CPU has, best first."""
    try:
        portable = INSTRUCTION_SETS[PORTABLE].load()
    except ImportError:
        return []
    names = [*portable.cpu_instruction_sets().split(), PORTABLE]
    return [name for name in names if importlib.util.find_spec(INSTRUCTION_SETS[name].module_name)]
