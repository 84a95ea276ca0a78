"""Checks this machine: its cores, torch, kernels and transfer libraries, its GPUs and its NICs."""

from collections.abc import Iterator

from pdmesh.doctor import gpu, network
from pdmesh.doctor.check import Check, probe
from pdmesh.doctor.torch_facts import TorchFacts
from pdmesh.runtime.cores import this_machine

TORCH = "from pdmesh.doctor.probes import describe_torch; describe_torch()"
KERNELS = "from pdmesh.kernels.cpu.precision import instruction_sets as s; print(', '.join(s()))"


def _native_kernels() -> Check:
    works, output = probe(KERNELS)
    if works and output:
        return Check("ok", "native kernels", output)
    return Check("note", "native kernels", "not built; install a C++ compiler and reinstall")


def check_machine() -> Iterator[Check]:
    yield Check("ok", "cores", f"{this_machine().num_threads} to compute on")
    works, output = probe(TORCH)
    if works:
        facts = TorchFacts.model_validate_json(output)
        yield Check("ok", "torch", f"{facts.version}, {len(facts.gpus)} GPUs")
        yield from gpu.check_gpus(facts)
    else:
        facts = TorchFacts(version="")
        yield Check("FAIL", "torch", f"{output}; reinstall torch, and check any GPU's driver")
    yield _native_kernels()
    yield from network.check_network(facts)
