"""`pdmesh doctor` checks this machine, and the workers and pairs of a running mesh."""

import asyncio
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Annotated

import grpc
import typer

from pdmesh.cli.columns import plain
from pdmesh.cli.options import AdminKey
from pdmesh.client.gateway import STATUS_TIMEOUT_S, GatewayClient
from pdmesh.config.settings import ClusterSettings
from pdmesh.config.sources import resolve
from pdmesh.config.values import split_address
from pdmesh.doctor.check import Check, Verdict
from pdmesh.doctor.machine import check_machine
from pdmesh.errors import ExitError, StartupError
from pdmesh.kv_transfer.protocol.pairings import (
    describe_differences,
    describe_terms,
    find_differences,
)
from pdmesh.kv_transfer.protocol.refusals import explain
from pdmesh.kv_transfer.protocol.unpaired import explain_unpaired
from pdmesh.membership.records import ROLE_NAMES
from pdmesh.rpc.credentials import ClusterCredentials
from pdmesh.v1.bootstrap_pb2 import ListWorkersRequest
from pdmesh.v1.bootstrap_pb2_grpc import BootstrapStub
from pdmesh.v1.decode_pb2 import MeasureLinkRequest
from pdmesh.v1.decode_pb2_grpc import DecodeStub
from pdmesh.v1.worker_pb2 import ROLE_DECODE, Pairing, WorkerInfo, WorkerRecord

MEASURE_TIMEOUT_S = 60
LIST_TIMEOUT_S = 10


def _describe_worker(worker_id: str, role: str, model: str, revision: str) -> str:
    return plain(f"{worker_id}: {role}, {model}, revision {revision or 'none'}").plain


def _listed_workers(records: Sequence[WorkerRecord]) -> Iterator[Check]:
    """The bootstrap doesn't know which models a gateway serves, so this can't be sure of all."""
    unpaired = explain_unpaired(records)
    has_prefill = any(record.info.role != ROLE_DECODE for record in records)
    has_several_models = len({record.info.served_model_name for record in records}) > 1
    for record in sorted(records, key=lambda record: (record.info.role, record.info.id)):
        info = record.info
        worker = _describe_worker(
            info.id, ROLE_NAMES[info.role], info.served_model_name, info.revision
        )
        reason = plain(unpaired.get(info.incarnation, "")).plain
        if reason and info.role != ROLE_DECODE:
            yield Check("FAIL", "worker", f"{worker}; it is unused: {reason}")
        elif reason and has_prefill:
            yield Check("note", "worker", f"{worker}; it may be unused: {reason}")
        else:
            yield Check("ok", "worker", worker)
    if has_several_models:
        advice = "--url asks a gateway which workers it uses"
        yield Check("note", "models", f"the workers serve several; {advice}")


async def _gateways_workers(gateway: GatewayClient) -> list[Check]:
    async with gateway:
        mesh = await gateway.get("/mesh")
    checks = []
    for each in mesh["workers"]:
        worker = _describe_worker(each["id"], each["role"], each["model"], each["revision"])
        if reason := each.get("unused_reason"):
            checks.append(Check("FAIL", "worker", f"{worker}; it is unused: {plain(reason)}"))
        elif each["state"] == "ready":
            checks.append(Check("ok", "worker", worker))
        else:
            verdict: Verdict = "FAIL" if each["state"] == "unreachable" else "note"
            checks.append(Check(verdict, "worker", f"{worker}; it is {each['state']}"))
    for lost in mesh.get("lost_workers", []):
        checks.append(Check("FAIL", "worker", f"{plain(lost['id'])}: {lost['role']}; it is lost"))
    return checks or [Check("note", "worker", f"none has joined {gateway.url}")]


async def _pair(
    credentials: ClusterCredentials, prefill: WorkerInfo, decode: WorkerInfo, pairing: Pairing
) -> Check:
    name = f"{pairing.prefill_id} -> {decode.id}"
    if pairing.mismatches:
        return Check("FAIL", "pair", explain(pairing.prefill_id, decode.id, pairing.mismatches))
    if pairing.error or not pairing.transport:
        return Check("FAIL", "pair", f"{name}: {pairing.error or 'handshake under way'}")
    differences = describe_differences(find_differences(prefill, decode))
    agreed = f"{name}: {pairing.transport}, {describe_terms(pairing.terms)}{differences}"
    request = MeasureLinkRequest(prefill_incarnation=pairing.prefill_incarnation)
    try:
        async with credentials.channel(decode.address) as channel:
            measured = await DecodeStub(channel).MeasureLink(request, timeout=MEASURE_TIMEOUT_S)
    except grpc.aio.AioRpcError as error:
        return Check("FAIL", "pair", f"{agreed}; measuring it failed: {error.details()}")
    return Check(
        "ok", "pair", f"{agreed}, {measured.num_bytes / measured.duration_s / 1e9:.2f} GB/s"
    )


async def _mesh(bootstrap: str, lists_workers: bool) -> list[Check]:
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
    infos = {worker.info.incarnation: worker.info for worker in listing.workers}
    pairs = []
    for decode in sorted(decodes, key=lambda worker: worker.info.id):
        for pairing in decode.status.pairings:
            prefill = infos.get(pairing.prefill_incarnation, WorkerInfo())
            pairs.append(await _pair(credentials, prefill, decode.info, pairing))
    workers = list(_listed_workers(listing.workers)) if lists_workers else []
    return workers + (pairs or [Check("note", "pair", f"none among {len(infos)} workers")])


def doctor(
    bootstrap: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="Also show this mesh's workers, and time its pairs."
        ),
    ] = None,
    url: Annotated[
        str | None,
        typer.Option("--url", metavar="URL", help="Also ask this gateway which workers it uses."),
    ] = None,
    admin_api_key: AdminKey = None,
) -> None:
    """Say what this machine has, and how to mend what it lacks. Exits with 1 on a failure."""
    try:
        if bootstrap:
            split_address(bootstrap)
    except ValueError as error:
        raise StartupError(f"--bootstrap is {bootstrap!r}: {error}") from None
    of_mesh = []
    if url:
        gateway = GatewayClient(url, admin_api_key, read_timeout_s=STATUS_TIMEOUT_S)
        of_mesh += asyncio.run(_gateways_workers(gateway))
    if bootstrap:
        of_mesh += asyncio.run(_mesh(bootstrap, lists_workers=not url))
    failed = False
    for check in itertools.chain(check_machine(), of_mesh):
        print(check, flush=True)
        failed |= check.verdict == "FAIL"
    if failed:
        raise typer.Exit(1)
