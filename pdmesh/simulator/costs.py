"""The file that `pdmesh calibrate` writes, and the simulator reads."""

import json
from pathlib import Path
from typing import Annotated, Any

from google.protobuf import json_format
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    field_validator,
)

from pdmesh.config.values import Count, Whole
from pdmesh.engine.sizing.memory import DeviceMemory
from pdmesh.errors import StartupError
from pdmesh.kv.geometry import Geometry
from pdmesh.runtime.cores import Machine
from pdmesh.runtime.output import write_whole
from pdmesh.simulator.step_model import Duration, StepModel
from pdmesh.v1.kv_pb2 import KvGeometry

VERSION = 1


def _parse_geometry(value: Any) -> Geometry:
    if isinstance(value, Geometry):
        return value
    try:
        return Geometry.from_proto(json_format.ParseDict(value, KvGeometry()))
    except (json_format.ParseError, TypeError) as error:
        raise ValueError(str(error)) from None


def _dump_geometry(geometry: Geometry) -> dict[str, Any]:
    return json_format.MessageToDict(geometry.to_proto(), preserving_proto_field_name=True)


StoredGeometry = Annotated[
    Geometry, PlainValidator(_parse_geometry), PlainSerializer(_dump_geometry)
]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Line(_Record):
    """A time that grows evenly with some count."""

    fixed_s: Duration
    each_s: Duration

    def at(self, count: int) -> float:
        return self.fixed_s + self.each_s * count


class LoadedWorker(_Record):
    """What a worker knows once it has loaded the model. Its pools are sized from this."""

    kernels: str
    is_on_cpu: bool
    vocab_size: Count
    context_length: Count
    """The model's own limit."""
    geometries: Annotated[tuple[StoredGeometry, ...], Field(min_length=1)]
    weight_bytes: Whole
    memory: DeviceMemory


class Contention(_Record):
    """A worker's steps while all of the machine's other workers compute too."""

    num_neighbours: Count
    beside_decode: StepModel
    """The neighbours decode one stream each, and so do little but read memory."""
    beside_prompts: StepModel


class WorkerCosts(_Record):
    settings: dict[str, JsonValue]
    """These costs hold only for workers that have these settings."""
    loaded: LoadedWorker
    alone: StepModel
    borrowing: StepModel | None
    """The steps while the worker also has an idle neighbour's cores."""
    contention: Contention | None


class ServingCosts(_Record):
    """The CPU time that a request takes outside the model's steps, in one kind of process."""

    request_s: Duration
    step: Line
    """The time for each step that yields tokens, by their number."""


class RequestCosts(_Record):
    latency: Line
    """A lone request's TTFT without its steps and its handoff, by the prompt's tokens."""
    handoff_s: Duration
    """What a handoff adds to that."""
    read: Line
    """The time to read a chunk of KV, by its bytes."""
    front_end: ServingCosts
    """The gateway, the bootstrap and the load generator."""
    decode: ServingCosts
    prefill_request_s: Duration


class Costs(_Record):
    version: int = VERSION
    machine: Machine
    workers: Annotated[tuple[WorkerCosts, ...], Field(min_length=1)]
    requests: RequestCosts

    @field_validator("machine")
    @classmethod
    def _has_cores(cls, machine: Machine) -> Machine:
        if machine.num_threads < 1:
            raise ValueError("it has no cores")
        return machine


def write_costs(path: Path, costs: Costs) -> None:
    write_whole(path, costs.model_dump_json(indent=1) + "\n")


def read_costs(path: Path) -> Costs:
    remedy = "`pdmesh calibrate` writes such a file"
    try:
        stored = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"can't read {path}: {error.strerror}; {remedy}") from None
    except ValueError as error:
        raise StartupError(f"{path} is not JSON ({error}); {remedy}") from None
    if not isinstance(stored, dict) or not {"version", "machine"} <= stored.keys():
        raise StartupError(f"{path} holds no costs; {remedy}")
    if stored["version"] != VERSION:
        raise StartupError(
            f"{path} has costs of version {stored['version']}, and this pdmesh reads version "
            f"{VERSION}; run `pdmesh calibrate` again"
        )
    try:
        return Costs.model_validate(stored)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        reason = problem["msg"].removeprefix("Value error, ")
        raise StartupError(f"{path} is damaged at {place}: {reason}; {remedy}") from None
