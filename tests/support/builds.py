"""The native kernels on each instruction set that this CPU has."""

import functools

from pdmesh.kernels.cpu.kernels import NativeKernels
from pdmesh.kernels.cpu.precision import FLOAT32, INSTRUCTION_SETS, instruction_sets
from tests.support.needs import need


@functools.cache
def builds_for(precision=FLOAT32):
    """Returns those that compute this precision differently, and the best again with threads."""
    names = [name for name in instruction_sets() if INSTRUCTION_SETS[name].suits(precision)]
    need(names, "the native kernels")
    single = [NativeKernels(name, 1, precision) for name in names]
    return [*single, NativeKernels(names[0], 3, precision)]
