"""What `pdmesh up` will start: every process's settings, checked before any starts."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pdmesh.config.settings import (
    BootstrapSettings,
    ClusterSettings,
    DecodeSettings,
    GatewaySettings,
    PrefillSettings,
    WorkerSettings,
    variable,
)
from pdmesh.config.sources import parse_overrides, resolve
from pdmesh.errors import StartupError
from pdmesh.launch.cores import Machine, share_out

DRAIN_TIMEOUT_S = 5.0


@dataclass(frozen=True)
class Wishes:
    """The options of `pdmesh up`. None leaves a setting to its variable or its default."""

    model: str | None = None
    host: str | None = None
    port: int | None = None
    prefill: int = 1
    decode: int = 1
    transport: str | None = None
    overrides: Sequence[str] = field(default_factory=list)


@dataclass(frozen=True)
class Plan:
    bootstrap: BootstrapSettings
    gateway: GatewaySettings
    workers: list[WorkerSettings]


def make_plan(wishes: Wishes, machine: Machine, environ: Mapping[str, str]) -> Plan:
    overrides = parse_overrides(wishes.overrides)
    for role, values in overrides.items():
        if "bootstrap" in values:
            raise StartupError(f"--set {role}.bootstrap: `up` starts its own; see bootstrap.port")
    cluster = _cluster(overrides, environ)
    overrides = {role: cluster | values for role, values in overrides.items()}
    if not environ.get(variable("drain_timeout_s")):
        overrides["gateway"].setdefault("drain_timeout_s", str(DRAIN_TIMEOUT_S))
    names = [
        values["served_model_name"]
        for values in overrides.values()
        if "served_model_name" in values
    ]
    # A model named for the workers is the mesh's, unless --model says otherwise.
    model = wishes.model or overrides["gateway"].get("model") or _common(overrides, "model")
    shared = _given(model=model, served_model_name=names[0] if names else None)
    expected = {"expect_prefill": wishes.prefill, "expect_decode": wishes.decode}
    listener = _given(host=wishes.host, port=wishes.port)
    gateway = resolve(GatewaySettings, shared | expected | listener | overrides["gateway"], environ)
    if len({gateway.model_name, *names}) > 1:
        raise StartupError(f"served_model_name differs between roles: {', '.join(names)}")

    # One name for all, so that a worker with another model is refused and not left unpaired.
    shared |= _given(served_model_name=gateway.model_name, transport=wishes.transport, port=0)
    roles: list[tuple[str, type[WorkerSettings], int]] = [
        *(("prefill", PrefillSettings, index) for index in range(wishes.prefill)),
        *(("decode", DecodeSettings, index) for index in range(wishes.decode)),
    ]
    workers = []
    for role, kind, index in roles:
        if index and (clashes := {"port", "worker_id"} & overrides[role].keys()):
            raise StartupError(f"--set {role}.{min(clashes)} can't hold for more than one worker")
        given = shared | {"worker_id": f"{role}-{index}"} | overrides[role]
        workers.append(resolve(kind, given, environ))
    if not wishes.prefill and gateway.local_prefill == "never" and workers[0].transport != "fake":
        raise StartupError("--prefill 0 with gateway.local_prefill=never could serve nothing")
    if wishes.prefill and workers[-1].transport == "fake":
        raise StartupError("a decode worker with transport fake takes no KV; add --prefill 0")
    shares = share_out(machine, [worker.num_ranks for worker in workers])
    host_ranks = sum(worker.num_ranks for worker in workers if worker.device == "cpu")
    for index, (worker, share) in enumerate(zip(workers, shares, strict=True)):
        update = _given(host_ranks=worker.host_ranks or host_ranks or None)
        if worker.cpus is None and worker.num_threads is None:
            update |= _given(cpus=share.cpus, num_threads=share.num_threads)
        workers[index] = worker.model_copy(update=update)
    bootstrap = resolve(BootstrapSettings, {"port": 0} | overrides["bootstrap"], environ)
    return Plan(bootstrap, gateway, workers)


def _cluster(
    overrides: Mapping[str, Mapping[str, str]], environ: Mapping[str, str]
) -> dict[str, str]:
    """What one role is told about access to the mesh holds for all. A token is made if need be."""
    shared = (
        {} if environ.get(variable("cluster_token")) else {"cluster_token": secrets.token_hex(32)}
    )
    for name in ClusterSettings.model_fields:
        given = [values[name] for values in overrides.values() if name in values]
        if name == "cluster_token" and len(set(given)) > 1:
            raise StartupError("cluster_token differs between roles")
        shared |= {name: given[0]} if given else {}
    return shared


def _given(**values: object) -> dict[str, object]:
    return {key: value for key, value in values.items() if value is not None}


def _common(overrides: Mapping[str, Mapping[str, str]], key: str) -> str | None:
    prefill, decode = overrides["prefill"].get(key), overrides["decode"].get(key)
    return prefill if prefill == decode else None
