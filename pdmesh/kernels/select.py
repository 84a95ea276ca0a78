"""Chooses the kernels for an `attention_backend` setting."""

import logging
import platform
from collections import Counter

import torch

from pdmesh.config.settings import flag
from pdmesh.errors import StartupError
from pdmesh.kernels.base import Kernels
from pdmesh.kernels.cpu.kernels import NativeKernels, instruction_sets
from pdmesh.kernels.reference.kernels import TorchKernels

log = logging.getLogger(__name__)


def _triton(device: torch.device, dtype: torch.dtype) -> Kernels:
    """Raises ImportError if Triton isn't installed or can't run with this device and type."""
    from pdmesh.kernels.gpu.kernels import TritonKernels
    from pdmesh.kernels.gpu.launch import is_interpreted

    if device.type != "cuda" and not is_interpreted():
        raise ImportError(f"it needs --device cuda, and that is {device}")
    if is_interpreted() and dtype is torch.bfloat16:
        raise ImportError("Triton's interpreter can't compute in bfloat16; see --dtype")
    return TritonKernels(device, dtype)


def _native_obstacle(available: list[str], backend: str) -> str | None:
    """Returns the reason not to use any of these builds of the native kernels, if there is one."""
    if not available:
        return "they weren't built; install a C++ compiler and reinstall pdmesh"
    if backend == "auto" and available == ["portable"] and platform.machine() == "x86_64":
        return "this CPU lacks AVX2"  # Fused multiply-adds would be emulated.
    return None


def select_kernels(
    setting: str,
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    num_threads: int,
    fallbacks: Counter[str],
) -> Kernels:
    """`backend` is the value of `setting`. Only `auto` falls back, and logs and counts that."""
    if backend == "triton" or (backend == "auto" and device.type == "cuda"):
        try:
            return _triton(device, dtype)
        except ImportError as error:
            if backend == "triton":
                raise StartupError(f"{flag(setting)} triton can't run: {error}") from None
            log.warning("using the slower torch kernels instead of Triton's: %s", error)
            fallbacks["kernels"] += 1
    suits_native = device.type == "cpu" and dtype is torch.float32
    if backend == "native" and not suits_native:
        raise StartupError(
            f"{flag(setting)} native needs --device cpu and --dtype float32, "
            f"and they are {device} and {str(dtype).removeprefix('torch.')}"
        )
    if backend != "torch" and suits_native:
        available = instruction_sets()
        obstacle = _native_obstacle(available, backend)
        if obstacle is None:
            return NativeKernels(available[0], num_threads)
        if backend == "native":
            raise StartupError(f"{flag(setting)} native can't run: {obstacle}")
        log.warning("using the slower torch kernels instead of the native ones: %s", obstacle)
        fallbacks["kernels"] += 1
    return TorchKernels(device, dtype)
