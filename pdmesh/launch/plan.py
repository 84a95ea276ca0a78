"""Turns a recipe into the settings of every process that a launcher will start."""

import logging
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from pydantic import SecretStr

from pdmesh.config import no_effect
from pdmesh.config.roles import role_of
from pdmesh.config.settings import (
    ROLES,
    BootstrapSettings,
    ClusterSettings,
    DecodeSettings,
    GatewaySettings,
    PrefillSettings,
    Settings,
    WorkerSettings,
)
from pdmesh.config.sources import override_origins, parse_overrides, resolve, set_variables
from pdmesh.errors import StartupError
from pdmesh.launch.gpus import assign_gpus, share_memory
from pdmesh.recipes.recipe import Group, Recipe
from pdmesh.runtime.cores import Machine, divide_cores

log = logging.getLogger(__name__)

S = TypeVar("S", bound=Settings)
OverridesByRole = Mapping[str, Mapping[str, str]]

SUPERVISED_DRAIN_TIMEOUT_S = 5.0
CLUSTER_TOKEN_BYTES = 32


@dataclass(frozen=True)
class UpOptions:
    """The options of `pdmesh up`. None leaves a setting to its variable or its default."""

    model: str | None = None
    host: str | None = None
    port: int | None = None
    prefill: int = 1
    decode: int = 1
    transport: str | None = None
    overrides: Sequence[str] = field(default_factory=list)


@dataclass(frozen=True)
class LaunchPlan:
    bootstrap: BootstrapSettings
    gateway: GatewaySettings
    workers: list[WorkerSettings]
    environments: Mapping[str | None, Mapping[str, str]] = field(default_factory=dict)
    """Each worker's variables, by its id. Those of the bootstrap and the gateway are under None."""
    core_sharing_workers: Sequence[WorkerSettings] = ()
    """The workers that use each other's idle cores."""

    def workers_of(self, model_name: str) -> list[WorkerSettings]:
        return [worker for worker in self.workers if worker.model_name == model_name]


def with_values(settings: S, **values: object) -> S:
    """Returns a copy with these values. A value of None leaves its setting as it is."""
    return settings.model_copy(update=_without_none(**values))


def with_defaults(settings: S, **values: object) -> S:
    """Does the same as `with_values`, but only for the settings that were not given."""
    unset = {name: value for name, value in values.items() if name not in settings.model_fields_set}
    return with_values(settings, **unset)


def _without_none(**values: object) -> dict[str, object]:
    return {name: value for name, value in values.items() if value is not None}


def default_recipe(options: UpOptions, environ: Mapping[str, str]) -> Recipe:
    """Builds the recipe that `up` runs when it is given none."""
    overrides = _overrides_by_role(options.overrides)
    served_names = [
        values["served_model_name"]
        for values in overrides.values()
        if "served_model_name" in values
    ]
    # A model named for the workers is the mesh's, unless --model says otherwise.
    model = options.model or _of_mesh(overrides, "model")
    shared = _without_none(
        model=model,
        model_revision=_of_mesh(overrides, "model_revision"),
        served_model_name=served_names[0] if served_names else None,
        json_model_override_args=_of_all_workers(overrides, "json_model_override_args"),
    )
    listener = _without_none(host=options.host, port=options.port)
    gateway = resolve(GatewaySettings, {**shared, **listener, **overrides["gateway"]}, environ)
    if gateway.models:
        raise StartupError(
            "`models` is only for a gateway that is started by hand; give `up` a recipe whose "
            "groups each have their own model"
        )
    if len({gateway.model_name, *served_names}) > 1:
        raise StartupError(f"served_model_name differs between roles: {', '.join(served_names)}")

    shared |= _without_none(transport=options.transport, port=0)
    groups = []
    if options.prefill:
        prefill = resolve(PrefillSettings, {**shared, **overrides["prefill"]}, environ)
        groups.append(Group("prefill", "prefill", options.prefill, prefill))
    decode = resolve(DecodeSettings, {**shared, **overrides["decode"]}, environ)
    groups.append(Group("decode", "decode", options.decode, decode))

    is_fake = decode.transport == "fake"
    if not options.prefill and gateway.local_prefill == "never" and not is_fake:
        raise StartupError("--prefill 0 with gateway.local_prefill=never could serve nothing")
    if options.prefill and is_fake:
        raise StartupError("a decode worker with transport fake takes no KV; add --prefill 0")
    bootstrap = resolve(BootstrapSettings, {"port": 0, **overrides["bootstrap"]}, environ)
    return Recipe(bootstrap, gateway, groups, origins=_origins(options.overrides, environ))


def _overrides_by_role(texts: Sequence[str]) -> OverridesByRole:
    """Cluster credentials that are given to one role also hold for the others."""
    overrides = parse_overrides(texts)
    credentials: dict[str, str] = {}
    for role, values in overrides.items():
        if "bootstrap" in values:
            raise StartupError(f"--set {role}.bootstrap: `up` starts its own; see bootstrap.port")
        for name in values.keys() & ClusterSettings.model_fields.keys():
            credentials[name] = values[name]
    return {role: credentials | values for role, values in overrides.items()}


def _of_mesh(overrides: OverridesByRole, setting: str) -> str | None:
    return overrides["gateway"].get(setting) or _of_all_workers(overrides, setting)


def _of_all_workers(overrides: OverridesByRole, setting: str) -> str | None:
    """Returns the value that prefill and decode workers were both given, if there is one."""
    value = overrides["prefill"].get(setting)
    return value if value == overrides["decode"].get(setting) else None


def _origins(overrides: Sequence[str], environ: Mapping[str, str]) -> dict[str, str]:
    origins: dict[str, str] = {}
    for role, kind in ROLES.items():
        of_role = set_variables(kind, environ) | override_origins(overrides, role)
        of_role |= {setting: setting for setting in ClusterSettings.model_fields}
        origins |= {f"{role}.{setting}": origin for setting, origin in of_role.items()}
    return origins


def started_groups(recipe: Recipe) -> list[Group]:
    """Gives each group its model's name, so a worker with other weights is refused, not ignored."""
    started = []
    for of_model in recipe.by_model():
        name = of_model.gateway.model_name
        for group in of_model.of_role("decode") if of_model.is_fake else of_model.groups:
            settings = with_values(group.settings, served_model_name=name)
            started.append(replace(group, settings=settings))
    return started


def expand(recipe: Recipe) -> LaunchPlan:
    """Lists every process of the recipe, for any launcher."""
    workers = []
    environments: dict[str | None, Mapping[str, str]] = {None: recipe.environment}
    for group in started_groups(recipe):
        settings = group.settings
        if group.count > 1 and (settings.port or settings.worker_id):
            clash = "port" if settings.port else "worker_id"
            raise StartupError(f"{group.name}.{clash} can't hold for more than one worker")
        if settings.node_rank or settings.dist_init_addr:
            raise StartupError(
                "node_rank and dist_init_addr are for a worker that is started by hand, with "
                f"`pdmesh {group.role}` on each node"
            )
        for index in range(group.count):
            worker_id = settings.worker_id or f"{group.name}-{index}"
            # The port becomes a flag even if it is 0, so that PDMESH_PORT doesn't reach a worker.
            workers.append(with_values(settings, worker_id=worker_id, port=settings.port))
            environments[worker_id] = {**recipe.environment, **group.environment}
    by_model = [_expecting(settings, workers) for settings in recipe.gateway.for_each_model()]
    return LaunchPlan(recipe.bootstrap, recipe.gateway.with_models(by_model), workers, environments)


def _expecting(gateway: GatewaySettings, workers: Sequence[WorkerSettings]) -> GatewaySettings:
    roles = [role_of(worker) for worker in workers if worker.model_name == gateway.model_name]
    return with_defaults(
        gateway, expect_prefill=roles.count("prefill"), expect_decode=roles.count("decode")
    )


def for_supervisor(plan: LaunchPlan) -> LaunchPlan:
    """Gives every process one cluster token, made if need be, and the bootstrap any free port."""
    processes = [plan.bootstrap, plan.gateway, *plan.workers]
    tokens = {settings.cluster_token for settings in processes if settings.cluster_token}
    if len(tokens) > 1:
        raise StartupError("cluster_token differs between roles")
    token = tokens.pop() if tokens else SecretStr(secrets.token_hex(CLUSTER_TOKEN_BYTES))
    bootstrap = with_defaults(plan.bootstrap, port=0)
    gateway = with_defaults(plan.gateway, drain_timeout_s=SUPERVISED_DRAIN_TIMEOUT_S)
    return replace(
        plan,
        bootstrap=with_values(bootstrap, cluster_token=token),
        gateway=with_values(gateway, cluster_token=token),
        workers=[with_values(worker, cluster_token=token) for worker in plan.workers],
    )


def with_profiling(recipe: Recipe, folder: str | None) -> Recipe:
    """Turns the recipe's `profiling` section into settings of its workers."""
    profiling = recipe.profiling
    if not profiling:
        return recipe
    by_role = {"prefill": profiling.prefill, "decode": profiling.decode or profiling.aggregated}

    measured = [group for each in recipe.by_model() if each.profiling for group in each.groups]

    def profiled(group: Group) -> Group:
        steps = by_role[group.role]
        if not steps or group.settings.engine != "pdmesh" or group not in measured:
            return group
        settings = with_values(
            group.settings,
            profile_steps=f"{steps.start_step}-{steps.stop_step}",
            profiler=profiling.type,
            profile_dir=folder,
        )
        return replace(group, settings=settings)

    return replace(recipe, groups=[profiled(group) for group in recipe.groups])


def for_cluster(recipe: Recipe) -> Recipe:
    """Fits the workers to the recipe's `resources`, for Slurm or Kubernetes.

    There each worker starts from flags alone, and would take a value that was meant for all workers
    as its own and warn of it. So the settings that only others use are left out.
    """
    resources = recipe.resources
    groups = []
    for group in recipe.groups:
        settings = no_effect.without_other_roles_settings(group.settings)
        settings = on_device(settings, resources.gpus_per_node)
        settings = spread_over_nodes(settings, resources.gpus_per_node)
        if 0 < resources.gpus_per_node < settings.ranks_on_a_node:
            raise StartupError(
                f"a {group.name} worker has {settings.ranks_on_a_node} ranks on a node, and "
                f"resources.gpus_per_node is {resources.gpus_per_node}; see nnodes"
            )
        threads = settings.num_ranks * resources.reserved_cpus
        groups.append(replace(group, settings=with_defaults(settings, num_threads=threads)))
    return replace(recipe, groups=groups)


def spread_over_nodes(worker: WorkerSettings, gpus_per_node: int) -> WorkerSettings:
    """Unless it says otherwise, a worker that outgrows a node fills as many as it needs."""
    # vLLM starts its own ranks, so one node must hold them all.
    if worker.engine != "pdmesh" or worker.nnodes or not 0 < gpus_per_node < worker.num_ranks:
        return worker
    return with_defaults(worker, ranks_per_node=gpus_per_node)


def place(plan: LaunchPlan, machine: Machine) -> LaunchPlan:
    """Shares one machine's memory, cores and GPUs among the workers."""
    workers = [on_device(worker, machine.num_gpus) for worker in plan.workers]
    has_own_cores = sum(worker.num_ranks for worker in workers) <= machine.num_threads
    is_placed_by_hand = any(worker.cpus or worker.num_threads for worker in workers)
    workers = _with_cores(_with_host_ranks(workers), machine)
    workers = share_memory(assign_gpus(workers, machine.num_gpus))
    if is_placed_by_hand or not has_own_cores:
        return replace(plan, workers=workers, core_sharing_workers=())
    core_sharing_workers = [
        worker
        for worker in workers
        if worker.engine == "pdmesh" and worker.device == "cpu" and worker.num_ranks == 1
    ]
    return replace(plan, workers=workers, core_sharing_workers=core_sharing_workers)


def _with_host_ranks(workers: list[WorkerSettings]) -> list[WorkerSettings]:
    cpu_ranks = sum(worker.num_ranks for worker in workers if worker.device == "cpu")
    return [
        with_values(worker, host_ranks=worker.host_ranks or cpu_ranks or None) for worker in workers
    ]


def _with_cores(workers: list[WorkerSettings], machine: Machine) -> list[WorkerSettings]:
    shares = divide_cores(machine, [worker.num_ranks for worker in workers])
    placed = []
    for worker, share in zip(workers, shares, strict=True):
        if worker.cpus is None and worker.num_threads is None:
            worker = with_values(worker, cpus=share.cpus, num_threads=share.num_threads)
        placed.append(worker)
    return placed


def on_device(worker: WorkerSettings, num_gpus: int) -> WorkerSettings:
    """Resolves the device `auto`, for a machine with that many GPUs."""
    if worker.device != "auto":
        return worker
    if num_gpus:
        return with_values(worker, device="cuda")
    # A fraction is meant for a GPU if it came with a request for one, and not with vLLM's default.
    if worker.mem_fraction_static is None or "device" not in worker.model_fields_set:
        return with_values(worker, device="cpu")
    log.info("%s runs on the CPU, without its mem_fraction_static for a GPU", worker.worker_id)
    values = worker.model_dump(exclude_unset=True, exclude={"mem_fraction_static"})
    return type(worker).model_validate(values | {"device": "cpu"})


def make_plan(options: UpOptions, machine: Machine, environ: Mapping[str, str]) -> LaunchPlan:
    return place(for_supervisor(expand(default_recipe(options, environ))), machine)
