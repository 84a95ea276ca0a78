"""Checks what computing on GPUs needs. It says nothing on a machine that has none."""

import importlib.util
import os
import shutil
import sysconfig
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from pdmesh.doctor.check import Check, probe
from pdmesh.doctor.torch_facts import TorchFacts

NVIDIA_DEVICE = Path("/dev/nvidiactl")
AMD_DEVICE = Path("/dev/kfd")
PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA_VENDOR = "0x10de"
DISPLAY_CLASS = "0x03"
SHARED_MEMORY = Path("/dev/shm")
MIN_SHARED_MEMORY_BYTES = 1 << 30
"""NCCL's guide to containers asks for this much."""
VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def _has_nvidia_card() -> bool:
    return any(
        vendor.read_text().strip() == NVIDIA_VENDOR
        and vendor.with_name("class").read_text().startswith(DISPLAY_CLASS)
        for vendor in PCI_DEVICES.glob("*/vendor")
    )


def _major(version: str) -> int:
    return int(version.partition(".")[0])


def _unusable(facts: TorchFacts) -> Check:
    """Explains why torch can't use GPUs of the kind that it was built for."""
    if facts.cuda and facts.driver_cuda and _major(facts.driver_cuda) < _major(facts.cuda):
        return Check(
            "FAIL",
            "GPUs",
            f"torch is built for CUDA {facts.cuda}, and the driver supports {facts.driver_cuda}; "
            f"upgrade the driver, or install torch's build for CUDA {_major(facts.driver_cuda)}",
        )
    if facts.gpus:
        remedy = f"free its memory, or install a build of torch for {facts.gpus[-1].name}"
        return Check("FAIL", "GPUs", f"{facts.error}; {remedy}")
    for name in VISIBILITY_VARIABLES:
        if name in os.environ:
            return Check("note", "GPUs", f"none, with {name}={os.environ[name]}; unset that")
    remedy = "see what `rocm-smi` says, and join the groups `video` and `render`"
    if facts.cuda:
        remedy = "see what `nvidia-smi` says, and with NVSwitch start nvidia-fabricmanager"
    return Check("FAIL", "GPUs", f"{facts.error or 'torch sees none'}; {remedy}")


def _unused_gpus(facts: TorchFacts) -> Iterator[Check]:
    """Serving on the CPU beside a GPU is no fault, so only a build for that GPU can fail."""
    has_nvidia = NVIDIA_DEVICE.exists()
    has_amd = AMD_DEVICE.exists()
    if facts.gpus or (has_nvidia and facts.cuda) or (has_amd and facts.rocm):
        yield _unusable(facts)
    elif has_nvidia or has_amd:
        build = "CUDA" if has_nvidia else "ROCm"
        yield Check("note", "GPUs", f"this torch can't use them; install its {build} build")
    elif _has_nvidia_card():
        remedy = "install NVIDIA's driver, and give a container `--gpus all`"
        yield Check("note", "GPUs", f"there is a card, but no {NVIDIA_DEVICE}; {remedy}")


def _c_compiler() -> Check:
    """Triton builds a Python module in C at its first launch, and finds its tools like this."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    compiler = next(filter(None, map(shutil.which, names)), None)
    if compiler is None:
        remedy = "install gcc, or set CC to a compiler"
        return Check("FAIL", "C compiler", f"Triton needs one, and finds no {names[0]}; {remedy}")
    headers = Path(sysconfig.get_path("include", "posix_prefix"))
    if not (headers / "Python.h").exists():
        remedy = f"on Debian, install python{sysconfig.get_python_version()}-dev"
        return Check("FAIL", "C compiler", f"Triton needs Python.h in {headers}; {remedy}")
    return Check("ok", "C compiler", f"{compiler}, with Python's headers")


def check_triton(device: str) -> Check:
    remedy = "install the version of triton that this torch requires"
    if not importlib.util.find_spec("triton"):
        return Check("FAIL", "Triton", f"not installed, so workers use slower kernels; {remedy}")
    works, output = probe(f"from pdmesh.doctor.probes import run_triton_kernel as r; r({device!r})")
    if works:
        return Check("ok", "Triton", f"{output} compiles and runs a kernel")
    if "[Errno" in output:
        remedy = "set TRITON_CACHE_DIR to a folder that can be written"
    elif "libcuda.so" in output or "ldconfig" in output:
        remedy = "set TRITON_LIBCUDA_PATH to the folder that has the driver's libcuda.so.1"
    return Check("FAIL", "Triton", f"{output}; {remedy}")


def _shared_memory() -> Check:
    free_bytes = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.exists() else 0
    found = f"{free_bytes >> 20} MiB are free in {SHARED_MEMORY}"
    if free_bytes >= MIN_SHARED_MEMORY_BYTES:
        return Check("ok", "shared memory", found)
    remedy = "give a container `--shm-size 1g` or more, and a pod an emptyDir of medium Memory"
    return Check("FAIL", "shared memory", f"{found}, and NCCL needs 1 GiB between ranks; {remedy}")


def check_gpus(facts: TorchFacts) -> Iterator[Check]:
    if facts.error or not facts.gpus:
        yield from _unused_gpus(facts)
        return
    kinds = Counter(f"{gpu.name} ({gpu.memory_bytes >> 30} GiB)" for gpu in facts.gpus)
    cards = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    runtime = f"CUDA {facts.cuda}" if facts.cuda else f"ROCm {facts.rocm}"
    yield Check("ok", "GPUs", f"{cards}, on {runtime}")
    compiler = _c_compiler()
    yield compiler
    if compiler.verdict == "ok":
        yield check_triton("cuda")
    if len(facts.gpus) > 1:
        yield _shared_memory()
