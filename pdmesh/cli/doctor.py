"""pdmesh doctor"""

import asyncio
import itertools
import os
import resource
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

import grpc
import typer

from pdmesh.config.settings import ClusterSettings
from pdmesh.config.sources import resolve
from pdmesh.config.values import split_address
from pdmesh.errors import ExitError, StartupError
from pdmesh.handoff.pairings import describe_terms
from pdmesh.handoff.refusals import explain
from pdmesh.launch.cores import this_machine
from pdmesh.rpc.access import Access
from pdmesh.transport.available import is_installed, rdma_ports
from pdmesh.v1.bootstrap_pb2 import ListWorkersRequest
from pdmesh.v1.bootstrap_pb2_grpc import BootstrapStub
from pdmesh.v1.decode_pb2 import MeasureLinkRequest
from pdmesh.v1.decode_pb2_grpc import DecodeStub
from pdmesh.v1.worker_pb2 import ROLE_DECODE, Pairing, WorkerInfo

TIMEOUT_S = 60

# Each runs in a process of its own, because a broken library can crash on import.
TORCH = "import torch; print(f'{torch.__version__}, {torch.cuda.device_count()} GPUs')"
KERNELS = "from pdmesh.kernels.native import instruction_sets as s; print(', '.join(s()))"
LIBRARIES = {
    "nixl": ("from nixl import _bindings", "reinstall pdmesh with its 'nixl' extra"),
    "mooncake": (
        "import mooncake.engine",
        "on Debian, install libibverbs1 libnuma1 libcurl4; without CUDA, use the 'mooncake' extra",
    ),
}


@dataclass(frozen=True)
class Finding:
    verdict: Literal["ok", "note", "FAIL"]
    subject: str
    detail: str

    def __str__(self) -> str:
        return f"{self.verdict:<6}{self.subject:<16}{self.detail}"


def _attempt(code: str) -> tuple[bool, str]:
    """Whether the code runs, and its last line of output."""
    command = [sys.executable, "-P", "-uc", f"{code}\nimport os; os._exit(0)"]
    result = subprocess.run(command, capture_output=True, text=True)
    lines = (result.stderr if result.returncode else result.stdout).strip().splitlines()
    return not result.returncode, lines[-1] if lines else ""


def _machine() -> Iterator[Finding]:
    yield Finding("ok", "cores", f"{this_machine().num_threads} to compute on")
    works, said = _attempt(TORCH)
    yield Finding("ok" if works else "FAIL", "torch", said)
    works, said = _attempt(KERNELS)
    if works and said:
        yield Finding("ok", "native kernels", said)
    else:
        yield Finding("note", "native kernels", "not built; install a C++ compiler and reinstall")
    for name, (code, remedy) in LIBRARIES.items():
        if not is_installed(name):
            yield Finding("note", name, f"not installed; install pdmesh with its '{name}' extra")
        elif (outcome := _attempt(code))[0]:
            yield Finding("ok", name, "loads")
        else:
            yield Finding("FAIL", name, f"{outcome[1]}; {remedy}")
    ports = rdma_ports()
    if ports:
        yield Finding("ok", "RDMA", ", ".join(ports))
    else:
        remedy = "with a NIC, load its driver and expose /dev/infiniband"
        yield Finding("note", "RDMA", f"no active port, so hosts will use TCP; {remedy}")
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY:
        yield Finding("ok", "locked memory", "unlimited")
    else:
        remedy = "RDMA locks the whole KV pool, so for it run `ulimit -l unlimited`"
        yield Finding("FAIL" if ports else "note", "locked memory", f"{limit >> 20} MiB; {remedy}")


async def _pair(access: Access, decode: WorkerInfo, pairing: Pairing) -> Finding:
    name = f"{pairing.prefill_id} -> {decode.id}"
    if pairing.mismatches:
        return Finding("FAIL", "pair", explain(pairing.prefill_id, decode.id, pairing.mismatches))
    if pairing.error or not pairing.transport:
        return Finding("FAIL", "pair", f"{name}: {pairing.error or 'handshake under way'}")
    agreed = f"{name}: {pairing.transport}, {describe_terms(pairing.terms)}"
    request = MeasureLinkRequest(prefill_incarnation=pairing.prefill_incarnation)
    try:
        async with access.channel(decode.address) as channel:
            moved = await DecodeStub(channel).MeasureLink(request, timeout=TIMEOUT_S)
    except grpc.aio.AioRpcError as error:
        return Finding("FAIL", "pair", f"{agreed}; measuring it failed: {error.details()}")
    return Finding("ok", "pair", f"{agreed}, {moved.num_bytes / moved.duration_s / 1e9:.2f} GB/s")


async def _mesh(bootstrap: str) -> list[Finding]:
    access = Access.of(resolve(ClusterSettings, {}, os.environ), bootstrap)
    try:
        async with access.channel(bootstrap) as channel:
            listing = await BootstrapStub(channel).ListWorkers(ListWorkersRequest(), timeout=10)
    except grpc.aio.AioRpcError as error:
        if error.code() is grpc.StatusCode.UNAUTHENTICATED:
            raise ExitError(f"the bootstrap at {bootstrap} says: {error.details()}") from None
        raise ExitError(f"no bootstrap answers at {bootstrap}; `pdmesh status` shows it") from None
    decodes = sorted(
        (w for w in listing.workers if w.info.role == ROLE_DECODE), key=lambda w: w.info.id
    )
    pairs = [await _pair(access, d.info, pairing) for d in decodes for pairing in d.status.pairings]
    return pairs or [Finding("note", "pair", f"none among {len(listing.workers)} workers")]


def doctor(
    bootstrap: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Also show and time each pair of this mesh."),
    ] = None,
) -> None:
    """Say what this machine has, and how to mend what it lacks. Exits with 1 on a failure."""
    try:
        if bootstrap:
            split_address(bootstrap)
    except ValueError as error:
        raise StartupError(f"--bootstrap is {bootstrap!r}: {error}") from None
    pairs = asyncio.run(_mesh(bootstrap)) if bootstrap else []
    failed = False
    for finding in itertools.chain(_machine(), pairs):
        print(finding, flush=True)
        failed |= finding.verdict == "FAIL"
    raise typer.Exit(int(failed))
