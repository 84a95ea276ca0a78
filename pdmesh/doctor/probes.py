"""Tries torch and Triton for real. Each probe runs in its own process, and prints a line."""

import ctypes
import os
import tempfile

import torch

from pdmesh.doctor.torch_facts import Gpu, TorchFacts

DMA_BUF_SUPPORTED = 124
"""The number of this device attribute in cuda.h."""


def _ask_nvidia_driver(facts: TorchFacts) -> None:
    """The driver's calls return 0 on success."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return
    answer = ctypes.c_int()
    if not driver.cuDriverGetVersion(ctypes.byref(answer)):
        facts.driver_cuda = f"{answer.value // 1000}.{answer.value % 1000 // 10}"
    if not (
        driver.cuInit(0) or driver.cuDeviceGetAttribute(ctypes.byref(answer), DMA_BUF_SUPPORTED, 0)
    ):
        facts.has_dma_buf = bool(answer.value)


def _compute_on_each_gpu(facts: TorchFacts) -> None:
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
        for index in range(torch.cuda.device_count()):
            properties = torch.cuda.get_device_properties(index)
            facts.gpus.append(Gpu(name=properties.name, memory_bytes=properties.total_memory))
            ones = torch.ones(8, 8, dtype=torch.bfloat16, device=index)
            (ones @ ones).cpu()
    except RuntimeError as error:
        facts.error = str(error).partition("\n")[0]


def describe_torch() -> None:
    facts = TorchFacts(version=torch.__version__, cuda=torch.version.cuda, rocm=torch.version.hip)
    _ask_nvidia_driver(facts)
    if facts.cuda or facts.rocm:
        _compute_on_each_gpu(facts)
    print(facts.model_dump_json())


def run_triton_kernel(device: str) -> None:
    """Compiles one of pdmesh's kernels, and compares its result with torch's."""
    import triton

    from pdmesh.kernels.gpu.kernels import TritonKernels

    x = torch.randn(4, 256, device=device)
    weight = torch.randn(256, device=device)
    # What is cached could hide a missing compiler. The new folder also shows that workers can
    # write to the cache.
    cache = triton.knobs.cache
    os.makedirs(cache.dir, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache.dir) as empty_cache:
        cache.dir = empty_cache
        found = TritonKernels(x.device, x.dtype).rms_norm(x, weight, 1e-6)
    if not torch.allclose(found, torch.rms_norm(x, [256], weight, 1e-6), atol=1e-4):
        raise SystemExit("a kernel's result differs from torch's")
    print(triton.__version__)
