"""Chooses the kernels for an `attention_backend` setting."""

import logging
import platform
from collections import Counter

import torch

from pdmesh.config.settings import flag
from pdmesh.errors import StartupError
from pdmesh.kernels.base import Kernels
from pdmesh.kernels.native import NativeKernels, instruction_sets
from pdmesh.kernels.reference import TorchKernels

log = logging.getLogger(__name__)


def select_kernels(
    setting: str,
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    num_threads: int,
    fallbacks: Counter[str],
) -> Kernels:
    suits_native = device.type == "cpu" and dtype is torch.float32
    if backend == "native" and not suits_native:
        raise StartupError(
            f"{flag(setting)} native needs --device cpu and --dtype float32, "
            f"and they are {device} and {str(dtype).removeprefix('torch.')}"
        )
    if backend != "torch" and suits_native:
        available = instruction_sets()
        if not available:
            obstacle = "they weren't built; install a C++ compiler and reinstall pdmesh"
        elif backend == "auto" and available == ["portable"] and platform.machine() == "x86_64":
            obstacle = "this CPU lacks AVX2"  # Fused multiply-adds would be emulated.
        else:
            return NativeKernels(available[0], num_threads)
        if backend == "native":
            raise StartupError(f"{flag(setting)} native can't run: {obstacle}")
        log.warning("using the slower torch kernels instead of the native ones: %s", obstacle)
        fallbacks["kernels"] += 1
    return TorchKernels(device, dtype)
