"""What a launcher will start: every process's settings, checked before any starts."""

import logging
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from pydantic import SecretStr

from pdmesh.config.settings import (
    BootstrapSettings,
    ClusterSettings,
    DecodeSettings,
    GatewaySettings,
    PrefillSettings,
    Settings,
    WorkerSettings,
)
from pdmesh.config.sources import parse_overrides, resolve
from pdmesh.errors import StartupError
from pdmesh.launch.cores import Machine, share_out
from pdmesh.recipes.recipe import Group, Recipe

log = logging.getLogger(__name__)

S = TypeVar("S", bound=Settings)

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
    environments: Mapping[str | None, Mapping[str, str]] = field(default_factory=dict)
    """By worker id, and under None for the other processes."""
    lenders: Sequence[WorkerSettings] = ()
    """The workers that use each other's idle cores."""


def changed(settings: S, **values: object) -> S:
    return settings.model_copy(update=_given(**values))


def with_defaults(settings: S, **values: object) -> S:
    return changed(
        settings, **{k: v for k, v in values.items() if k not in settings.model_fields_set}
    )


def recipe_of(wishes: Wishes, environ: Mapping[str, str]) -> Recipe:
    """The recipe that `up` runs when it is given none."""
    overrides = parse_overrides(wishes.overrides)
    for role, values in overrides.items():
        if "bootstrap" in values:
            raise StartupError(f"--set {role}.bootstrap: `up` starts its own; see bootstrap.port")
    cluster = {
        name: values[name]
        for values in overrides.values()
        for name in ClusterSettings.model_fields.keys() & values.keys()
    }
    overrides = {role: cluster | values for role, values in overrides.items()}
    names = [
        values["served_model_name"]
        for values in overrides.values()
        if "served_model_name" in values
    ]
    # A model named for the workers is the mesh's, unless --model says otherwise.
    model = wishes.model or overrides["gateway"].get("model") or _common(overrides, "model")
    shared = _given(model=model, served_model_name=names[0] if names else None)
    shared |= _given(json_model_override_args=_common(overrides, "json_model_override_args"))
    listener = _given(host=wishes.host, port=wishes.port)
    gateway = resolve(GatewaySettings, shared | listener | overrides["gateway"], environ)
    if len({gateway.model_name, *names}) > 1:
        raise StartupError(f"served_model_name differs between roles: {', '.join(names)}")

    shared |= _given(transport=wishes.transport, port=0)
    roles: list[tuple[str, type[WorkerSettings], int]] = [
        ("prefill", PrefillSettings, wishes.prefill),
        ("decode", DecodeSettings, wishes.decode),
    ]
    groups = [
        Group(role, role, count, resolve(kind, shared | overrides[role], environ))
        for role, kind, count in roles
        if count
    ]
    is_fake = groups[-1].settings.transport == "fake"
    if not wishes.prefill and gateway.local_prefill == "never" and not is_fake:
        raise StartupError("--prefill 0 with gateway.local_prefill=never could serve nothing")
    if wishes.prefill and is_fake:
        raise StartupError("a decode worker with transport fake takes no KV; add --prefill 0")
    return Recipe(
        resolve(BootstrapSettings, {"port": 0} | overrides["bootstrap"], environ), gateway, groups
    )


def started_groups(recipe: Recipe) -> list[Group]:
    """All have one served name, so that a worker with another model is refused, not ignored."""
    is_fake = all(group.settings.transport == "fake" for group in recipe.of_role("decode"))
    return [
        replace(
            group, settings=changed(group.settings, served_model_name=recipe.gateway.model_name)
        )
        for group in (recipe.of_role("decode") if is_fake else recipe.groups)
    ]


def expand(recipe: Recipe) -> Plan:
    """Every process, for any launcher."""
    workers, environments = [], dict[str | None, Mapping[str, str]]({None: recipe.environment})
    for group in started_groups(recipe):
        own = group.settings
        if group.count > 1 and (clash := "port" if own.port else own.worker_id and "worker_id"):
            raise StartupError(f"{group.name}.{clash} can't hold for more than one worker")
        for index in range(group.count):
            workers.append(
                changed(own, worker_id=own.worker_id or f"{group.name}-{index}", port=own.port)
            )
            environments[workers[-1].worker_id] = {**recipe.environment, **group.environment}
    num_prefills = sum(isinstance(worker, PrefillSettings) for worker in workers)
    expected = {"expect_prefill": num_prefills, "expect_decode": len(workers) - num_prefills}
    return Plan(recipe.bootstrap, with_defaults(recipe.gateway, **expected), workers, environments)


def for_supervisor(plan: Plan) -> Plan:
    """With a cluster token, made if need be, and a bootstrap on any free port."""
    everyone = [plan.bootstrap, plan.gateway, *plan.workers]
    if len(tokens := {s.cluster_token for s in everyone if s.cluster_token}) > 1:
        raise StartupError("cluster_token differs between roles")
    token = tokens.pop() if tokens else SecretStr(secrets.token_hex(32))
    return replace(
        plan,
        bootstrap=changed(with_defaults(plan.bootstrap, port=0), cluster_token=token),
        gateway=changed(
            with_defaults(plan.gateway, drain_timeout_s=DRAIN_TIMEOUT_S), cluster_token=token
        ),
        workers=[changed(worker, cluster_token=token) for worker in plan.workers],
    )


def role_of(worker: WorkerSettings) -> str:
    return "prefill" if isinstance(worker, PrefillSettings) else "decode"


def with_profiling(recipe: Recipe, folder: str | None) -> Recipe:
    if not (profiling := recipe.profiling):
        return recipe
    by_role = {"prefill": profiling.prefill, "decode": profiling.decode or profiling.aggregated}

    def profiled(group: Group) -> Group:
        if not (steps := by_role[group.role]):
            return group
        own = {"profile_steps": f"{steps.start_step}-{steps.stop_step}", "profiler": profiling.type}
        return replace(group, settings=changed(group.settings, **own, profile_dir=folder))

    return replace(recipe, groups=list(map(profiled, recipe.groups)))


def for_cluster(recipe: Recipe) -> Recipe:
    """Its workers on the resources that it names, each within one node."""
    resources, groups = recipe.resources, []
    for group in recipe.groups:
        own = on_device(group.settings, resources.gpus_per_node)
        if own.num_nodes > 1 or 0 < resources.gpus_per_node < own.num_ranks:
            raise StartupError(f"a {group.name} worker spans nodes, which needs --launcher ray")
        threads = own.num_ranks * resources.reserved_cpus
        groups.append(replace(group, settings=with_defaults(own, num_threads=threads)))
    return replace(recipe, groups=groups)


def place(plan: Plan, machine: Machine) -> Plan:
    """Shares one machine's cores and GPUs among the workers."""
    workers = [on_device(worker, machine.num_gpus) for worker in plan.workers]
    shares = share_out(machine, [worker.num_ranks for worker in workers])
    host_ranks = sum(worker.num_ranks for worker in workers if worker.device == "cpu")
    has_own_gpus = sum(w.num_ranks for w in workers if w.device == "cuda") <= machine.num_gpus
    has_own_cores = sum(worker.num_ranks for worker in workers) <= machine.num_threads
    is_by_hand = any(worker.cpus or worker.num_threads for worker in workers)
    next_gpu = 0
    for index, (worker, share) in enumerate(zip(workers, shares, strict=True)):
        update = _given(host_ranks=worker.host_ranks or host_ranks or None)
        if worker.cpus is None and worker.num_threads is None:
            update |= _given(cpus=share.cpus, num_threads=share.num_threads)
        if worker.device == "cuda" and has_own_gpus:
            update["device"], next_gpu = f"cuda:{next_gpu}", next_gpu + worker.num_ranks
        workers[index] = worker.model_copy(update=update)
    lenders = [worker for worker in workers if worker.device == "cpu" and worker.num_ranks == 1]
    return replace(
        plan, workers=workers, lenders=lenders if has_own_cores and not is_by_hand else ()
    )


def on_device(worker: WorkerSettings, num_gpus: int) -> WorkerSettings:
    if worker.device != "auto" or num_gpus:
        return changed(worker, device="cuda") if worker.device == "auto" else worker
    if worker.mem_fraction_static is None:
        return changed(worker, device="cpu")
    log.info("%s runs on the CPU, without its mem_fraction_static for a GPU", worker.worker_id)
    values = worker.model_dump(exclude_unset=True, exclude={"mem_fraction_static"})
    return type(worker).model_validate(values | {"device": "cpu"})


def make_plan(wishes: Wishes, machine: Machine, environ: Mapping[str, str]) -> Plan:
    return place(for_supervisor(expand(recipe_of(wishes, environ))), machine)


def _given(**values: object) -> dict[str, object]:
    return {key: value for key, value in values.items() if value is not None}


def _common(overrides: Mapping[str, Mapping[str, str]], key: str) -> str | None:
    prefill, decode = overrides["prefill"].get(key), overrides["decode"].get(key)
    return prefill if prefill == decode else None
