"""Checks a worker's record, before anything is sized, dialled or logged from it."""

from pdmesh.config.values import split_address
from pdmesh.errors import invalid
from pdmesh.v1.worker_pb2 import (
    ROLE_DECODE,
    ROLE_PREFILL,
    WORKER_STATE_STARTING,
    WorkerRecord,
    WorkerStatus,
)

ROLE_NAMES = {ROLE_PREFILL: "prefill", ROLE_DECODE: "decode"}
ROLES_BY_NAME = {name: role for role, name in ROLE_NAMES.items()}
MAX_RECORD_BYTES = 1 << 20
MAX_LOAD_BYTES = 1 << 16
MAX_NAME_CHARACTERS = 256
MAX_REPLICAS = 1024


def check_record(record: WorkerRecord) -> None:
    info = record.info
    if record.ByteSize() > MAX_RECORD_BYTES:
        raise invalid("worker", f"is over {MAX_RECORD_BYTES} bytes")
    names = {"id": info.id, "incarnation": info.incarnation, "address": info.address}
    for field, value in names.items():
        if not (0 < len(value) <= MAX_NAME_CHARACTERS and value.isprintable()):
            reason = f"must have 1 to {MAX_NAME_CHARACTERS} printable characters"
            raise invalid(f"worker.info.{field}", reason)
    try:
        split_address(info.address)
    except ValueError as error:
        raise invalid("worker.info.address", str(error)) from None
    if info.role not in ROLE_NAMES:
        raise invalid("worker.info.role", "must be ROLE_PREFILL or ROLE_DECODE")
    if info.num_replicas > MAX_REPLICAS:
        raise invalid("worker.info.num_replicas", f"must be at most {MAX_REPLICAS}")
    has_page_size = info.geometries and all(geometry.page_size for geometry in info.geometries)
    if record.status.state != WORKER_STATE_STARTING and not has_page_size:
        raise invalid("worker.info.geometries", "a worker that has started must give its page size")


def check_load(load: WorkerStatus) -> None:
    if load.pairings or load.ByteSize() > MAX_LOAD_BYTES:
        raise invalid("load", f"must have no pairings, and at most {MAX_LOAD_BYTES} bytes")
