"""Checks what moving KV needs: the transfer libraries, RDMA, and a NIC's access to GPU memory."""

import os
import resource
from collections.abc import Iterator

from pdmesh.doctor.check import Check, Verdict, probe
from pdmesh.doctor.torch_facts import TorchFacts
from pdmesh.kv_transfer.transport import mooncake_build, rdma
from pdmesh.kv_transfer.transport.available import is_installed

MOONCAKE_TRUE_VALUES = ("1", "true", "on", "yes")
ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def _not_installed(name: str, extra: str) -> Check:
    remedy = f"install pdmesh with its '{extra}' extra, or run `make install-{name}`"
    return Check("note", name, f"not installed; {remedy}")


def _nixl() -> Check:
    if not is_installed("nixl"):
        return _not_installed("nixl", "nixl")
    works, output = probe("from nixl import _bindings")
    if works:
        return Check("ok", "nixl", "loads")
    return Check("FAIL", "nixl", f"{output}; reinstall pdmesh with its 'nixl' extra")


def check_mooncake(facts: TorchFacts) -> Check:
    extra = mooncake_build.suitable_extra(bool(facts.gpus), facts.cuda)
    if not is_installed("mooncake"):
        return _not_installed("mooncake", extra)
    # A build for GPUs finds its runtime among the libraries that torch has loaded.
    works, output = probe(
        "import torch, mooncake.engine" if facts.gpus else "import mooncake.engine"
    )
    if not works:
        return Check("FAIL", "mooncake", mooncake_build.explain_import_error(output, extra))
    builds = mooncake_build.installed_builds()
    wanted = mooncake_build.DISTRIBUTIONS[extra]
    if facts.gpus and builds and builds != [wanted]:
        verdict: Verdict = "FAIL" if mooncake_build.CPU_BUILD in builds else "note"
        found = f"{' and '.join(builds)} is installed, and this torch and GPU call for {wanted}"
        return Check(verdict, "mooncake", f"{found}; {mooncake_build.replacement_advice(extra)}")
    return Check("ok", "mooncake", "loads")


def _rdma_ports(ports: list[str]) -> Check:
    """A container may be given only some of its host's devices, so one open port is enough."""
    if ports:
        return Check("ok", "RDMA", ", ".join(ports))
    if devices := rdma.closed_devices():
        return Check("FAIL", "RDMA", f"hosts will use TCP, since {rdma.explain_closed(devices)}")
    remedy = "with a NIC, load its driver and expose /dev/infiniband"
    return Check("note", "RDMA", f"no active port, so hosts will use TCP; {remedy}")


def _locked_memory(has_rdma: bool) -> Check:
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY:
        return Check("ok", "locked memory", "unlimited")
    remedy = "RDMA locks the whole KV pool, so for it run `ulimit -l unlimited`"
    if has_rdma:
        remedy += ", and give a container `--ulimit memlock=-1`"
    return Check("FAIL" if has_rdma else "note", "locked memory", f"{limit >> 20} MiB; {remedy}")


def _gpu_direct(facts: TorchFacts) -> Check:
    """A NIC registers an NVIDIA GPU's memory through nvidia-peermem, or else as a DMA-BUF."""
    subject = "GPUDirect RDMA"
    uses_peermem = rdma.has_peermem()
    if "WITH_NVIDIA_PEERMEM" in os.environ:
        uses_peermem = os.environ["WITH_NVIDIA_PEERMEM"].lower() in MOONCAKE_TRUE_VALUES
    if uses_peermem and rdma.has_peermem():
        return Check("ok", subject, "through nvidia-peermem")
    if not uses_peermem and facts.has_dma_buf:
        return Check("ok", subject, "through DMA-BUF")
    if rdma.has_peermem() or facts.has_dma_buf:
        found = "WITH_NVIDIA_PEERMEM has Mooncake register memory in a way that this host lacks"
        return Check("FAIL", subject, f"{found}; unset it")
    remedy = "run `modprobe nvidia-peermem`, or install NVIDIA's open kernel modules for DMA-BUF"
    return Check("FAIL", subject, f"a NIC can't register GPU memory; {remedy}")


def _allocator() -> Iterator[Check]:
    for name in ALLOCATOR_VARIABLES:
        if "expandable_segments:True" in os.environ.get(name, ""):
            found = "with expandable_segments, Mooncake and NIXL may fail to register a KV pool"
            yield Check("note", "GPU allocator", f"{found}; remove that from {name}")


def check_rdma(facts: TorchFacts) -> Iterator[Check]:
    ports = rdma.rdma_ports()
    yield _rdma_ports(ports)
    yield _locked_memory(has_rdma=bool(ports))
    if ports and facts.gpus and facts.cuda:
        yield _gpu_direct(facts)
    if facts.gpus:
        yield from _allocator()


def check_network(facts: TorchFacts) -> Iterator[Check]:
    yield _nixl()
    yield check_mooncake(facts)
    yield from check_rdma(facts)
