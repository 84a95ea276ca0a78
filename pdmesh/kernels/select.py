"""Chooses the kernels for an `attention_backend` setting."""

import logging
import platform
from collections import Counter

import torch

from pdmesh.config.settings import flag
from pdmesh.errors import StartupError
from pdmesh.kernels.base import Kernels
from pdmesh.kernels.cpu.kernels import NativeKernels
from pdmesh.kernels.cpu.precision import INSTRUCTION_SETS, PORTABLE, Precision, instruction_sets
from pdmesh.kernels.cpu.self_check import first_difference
from pdmesh.kernels.reference.kernels import TorchKernels

log = logging.getLogger(__name__)

NATIVE_DTYPES = (torch.float32, torch.bfloat16)


def _triton(device: torch.device, dtype: torch.dtype) -> Kernels:
    """Raises ImportError if Triton isn't installed or can't run with this device and type."""
    from pdmesh.kernels.gpu.kernels import TritonKernels
    from pdmesh.kernels.gpu.launch import is_interpreted

    if device.type != "cuda" and not is_interpreted():
        raise ImportError(f"it needs --device cuda, and that is {device}")
    if is_interpreted() and dtype is torch.bfloat16:
        raise ImportError("Triton's interpreter can't compute in bfloat16; see --dtype")
    return TritonKernels(device, dtype)


def _checked_instruction_set(precision: Precision, fallbacks: Counter[str]) -> str | None:
    """Returns the best built instruction set whose kernels agree with the portable ones."""
    for name in instruction_sets():
        if not INSTRUCTION_SETS[name].suits(precision):
            continue
        faulty_kernel = None if name == PORTABLE else first_difference(name, precision)
        if faulty_kernel is None:
            return name
        message = "not using the %s kernels: %s differs from the portable kernels' result"
        log.error(message, name, faulty_kernel)
        fallbacks["kernels"] += 1
    return None


def _native_obstacle(instruction_set: str | None, is_required: bool) -> str | None:
    """Returns the reason not to use the native kernels, if there is one."""
    if instruction_set is None:
        return "they weren't built; install a C++ compiler and reinstall pdmesh"
    if not is_required and instruction_set == PORTABLE and platform.machine() == "x86_64":
        return "there are none for AVX2 that this CPU can run"  # Multiply-adds would be emulated.
    return None


def select_kernels(
    setting: str,
    backend: str,
    device: torch.device,
    precision: Precision,
    num_threads: int,
    fallbacks: Counter[str],
) -> Kernels:
    """`backend` is the value of `setting`. Only `auto` falls back, and logs and counts that."""
    dtype = precision.dtype
    demand = None  # This is the setting, if any, that only the native kernels can meet.
    if precision.int8_activations:
        demand = "--activation-dtype int8"
    elif backend == "native":
        demand = f"{flag(setting)} native"
    suits_native = device.type == "cpu" and dtype in NATIVE_DTYPES
    if demand and not suits_native:
        raise StartupError(
            f"{demand} needs --device cpu and --dtype float32 or bfloat16, "
            f"and they are {device} and {str(dtype).removeprefix('torch.')}"
        )
    if backend == "triton" or (backend == "auto" and device.type == "cuda"):
        try:
            return _triton(device, dtype)
        except ImportError as error:
            if backend == "triton":
                raise StartupError(f"{flag(setting)} triton can't run: {error}") from None
            log.warning("using the slower torch kernels instead of Triton's: %s", error)
            fallbacks["kernels"] += 1
    if backend != "torch" and suits_native:
        instruction_set = _checked_instruction_set(precision, fallbacks)
        obstacle = _native_obstacle(instruction_set, is_required=demand is not None)
        if instruction_set and not obstacle:
            return NativeKernels(instruction_set, num_threads, precision)
        if demand:
            raise StartupError(f"{demand} can't run on the native kernels: {obstacle}")
        log.warning("using the slower torch kernels instead of the native ones: %s", obstacle)
        fallbacks["kernels"] += 1
    return TorchKernels(device, dtype)
