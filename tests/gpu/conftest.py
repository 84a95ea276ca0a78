"""These tests run on a GPU under `make test-gpu`, and otherwise in Triton's interpreter."""

import importlib.util
import os

import pytest
import torch

from tests.support.needs import need

ON_GPU = bool(os.environ.get("TEST_ON_GPU"))
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when a kernel is defined.


@pytest.fixture(autouse=True)
def device():
    if ON_GPU and not torch.cuda.is_available():
        pytest.exit("torch finds no GPU", 1)
    need(importlib.util.find_spec("triton"), "the triton package")
    torch.manual_seed(0)
    return torch.device("cuda:0" if ON_GPU else "cpu")


@pytest.fixture
def half(device):
    """The 16-bit type to test. Triton's interpreter has no bfloat16 arithmetic."""
    return torch.bfloat16 if ON_GPU else torch.float16


@pytest.fixture
def triton(device):
    from pdmesh.kernels.gpu.kernels import TritonKernels

    return lambda dtype=torch.float32: TritonKernels(device, dtype)
