"""Builds the native CPU kernels, once per instruction set. The rest is in pyproject.toml."""

import platform
from pathlib import Path

from setuptools import Extension, setup

SOURCE = Path("pdmesh/kernels/cpu/csrc")
# If the compiler fused multiplies and adds itself, tiles of different sizes would round
# differently, and a token's result would depend on its batch.
COMMON_FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-pthread"]

instruction_sets: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    instruction_sets["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    instruction_sets["avx512"] = ["-mavx512f", "-mavx512bw", "-mfma", "-mf16c"]

setup(
    ext_modules=[
        Extension(
            f"pdmesh.kernels.cpu._{name}",
            sources=[str(SOURCE / f"{name}.cpp")],
            depends=sorted(map(str, SOURCE.glob("*.h"))),
            extra_compile_args=COMMON_FLAGS + flags,
            extra_link_args=["-pthread"],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
            optional=True,  # Without a compiler, workers use the torch kernels and say so.
        )
        for name, flags in instruction_sets.items()
    ],
    options={
        "build_ext": {"parallel": len(instruction_sets)},
        "bdist_wheel": {"py_limited_api": "cp311"},
    },
)
