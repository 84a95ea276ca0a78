import pytest

from pdmesh.kernels.cpu.kernels import NativeKernels
from pdmesh.kernels.cpu.precision import instruction_sets
from tests.support.needs import need


@pytest.fixture(scope="module")
def builds():
    """Every build that this CPU runs, and the best one again with threads."""
    names = instruction_sets()
    need(names, "the native kernels")
    return [NativeKernels(name, 1) for name in names] + [NativeKernels(names[0], 3)]
