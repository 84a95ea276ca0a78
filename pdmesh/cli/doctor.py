"""`pdmesh doctor` checks this machine, and the pairs of a running mesh."""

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
from pdmesh.kv_transfer.protocol.pairings import describe_terms
from pdmesh.kv_transfer.protocol.refusals import explain
from pdmesh.kv_transfer.transport.available import is_installed, rdma_ports
from pdmesh.rpc.credentials import ClusterCredentials
from pdmesh.runtime.cores import this_machine
from pdmesh.v1.bootstrap_pb2 import ListWorkersRequest
from pdmesh.v1.bootstrap_pb2_grpc import BootstrapStub
from pdmesh.v1.decode_pb2 import MeasureLinkRequest
from pdmesh.v1.decode_pb2_grpc import DecodeStub
from pdmesh.v1.worker_pb2 import ROLE_DECODE, Pairing, WorkerInfo

MEASURE_TIMEOUT_S = 60
LIST_TIMEOUT_S = 10

# Each probe runs in a process of its own, because a broken library can crash on import.
TORCH = "import torch; print(f'{torch.__version__}, {torch.cuda.device_count()} GPUs')"
KERNELS = "from pdmesh.kernels.cpu.precision import instruction_sets as s; print(', '.join(s()))"
LIBRARIES = {
    "nixl": ("from nixl import _bindings", "reinstall pdmesh with its 'nixl' extra"),
    "mooncake": (
        "import mooncake.engine",
        "on Debian, install libibverbs1 libnuma1 libcurl4; without CUDA, use the 'mooncake' extra",
    ),
}


@dataclass(frozen=True)
class Check:
    verdict: Literal["ok", "note", "FAIL"]
    subject: str
    detail: str

    def __str__(self) -> str:
        return f"{self.verdict:<6}{self.subject:<16}{self.detail}"


def _probe(code: str) -> tuple[bool, str]:
    """Returns whether the code runs, and its last line of output."""
    command = [sys.executable, "-P", "-uc", f"{code}\nimport os; os._exit(0)"]
    result = subprocess.run(command, capture_output=True, text=True)
    lines = (result.stderr if result.returncode else result.stdout).strip().splitlines()
    return not result.returncode, lines[-1] if lines else ""


def _machine() -> Iterator[Check]:
    yield Check("ok", "cores", f"{this_machine().num_threads} to compute on")
    works, output = _probe(TORCH)
    yield Check("ok" if works else "FAIL", "torch", output)
    works, output = _probe(KERNELS)
    if works and output:
        yield Check("ok", "native kernels", output)
    else:
        yield Check("note", "native kernels", "not built; install a C++ compiler and reinstall")
    for name, (code, remedy) in LIBRARIES.items():
        if not is_installed(name):
            remedy = f"install pdmesh with its '{name}' extra, or run `make install-{name}`"
            yield Check("note", name, f"not installed; {remedy}")
            continue
        works, output = _probe(code)
        yield Check("ok", name, "loads") if works else Check("FAIL", name, f"{output}; {remedy}")


def _rdma() -> Iterator[Check]:
    ports = rdma_ports()
    if ports:
        yield Check("ok", "RDMA", ", ".join(ports))
    else:
        remedy = "with a NIC, load its driver and expose /dev/infiniband"
        yield Check("note", "RDMA", f"no active port, so hosts will use TCP; {remedy}")
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY:
        yield Check("ok", "locked memory", "unlimited")
    else:
        remedy = "RDMA locks the whole KV pool, so for it run `ulimit -l unlimited`"
        yield Check("FAIL" if ports else "note", "locked memory", f"{limit >> 20} MiB; {remedy}")


async def _pair(credentials: ClusterCredentials, decode: WorkerInfo, pairing: Pairing) -> Check:
    name = f"{pairing.prefill_id} -> {decode.id}"
    if pairing.mismatches:
        return Check("FAIL", "pair", explain(pairing.prefill_id, decode.id, pairing.mismatches))
    if pairing.error or not pairing.transport:
        return Check("FAIL", "pair", f"{name}: {pairing.error or 'handshake under way'}")
    agreed = f"{name}: {pairing.transport}, {describe_terms(pairing.terms)}"
    request = MeasureLinkRequest(prefill_incarnation=pairing.prefill_incarnation)
    try:
        async with credentials.channel(decode.address) as channel:
            measured = await DecodeStub(channel).MeasureLink(request, timeout=MEASURE_TIMEOUT_S)
    except grpc.aio.AioRpcError as error:
        return Check("FAIL", "pair", f"{agreed}; measuring it failed: {error.details()}")
    return Check(
        "ok", "pair", f"{agreed}, {measured.num_bytes / measured.duration_s / 1e9:.2f} GB/s"
    )


async def _mesh(bootstrap: str) -> list[Check]:
    credentials = ClusterCredentials.of(resolve(ClusterSettings, {}, os.environ), bootstrap)
    try:
        async with credentials.channel(bootstrap) as channel:
            listing = await BootstrapStub(channel).ListWorkers(
                ListWorkersRequest(), timeout=LIST_TIMEOUT_S
            )
    except grpc.aio.AioRpcError as error:
        if error.code() is grpc.StatusCode.UNAUTHENTICATED:
            raise ExitError(f"the bootstrap at {bootstrap} says: {error.details()}") from None
        raise ExitError(f"no bootstrap answers at {bootstrap}; `pdmesh status` shows it") from None
    decodes = [worker for worker in listing.workers if worker.info.role == ROLE_DECODE]
    pairs = []
    for decode in sorted(decodes, key=lambda worker: worker.info.id):
        for pairing in decode.status.pairings:
            pairs.append(await _pair(credentials, decode.info, pairing))
    return pairs or [Check("note", "pair", f"none among {len(listing.workers)} workers")]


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
    for check in itertools.chain(_machine(), _rdma(), pairs):
        print(check, flush=True)
        failed |= check.verdict == "FAIL"
    if failed:
        raise typer.Exit(1)
