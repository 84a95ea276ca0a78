"""Chooses where a supervisor's workers run. The bootstrap and the gateway always run beside it."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from pdmesh.config.settings import GatewaySettings, Settings, WorkerSettings
from pdmesh.errors import StartupError
from pdmesh.launch import interpreter
from pdmesh.launch.child import Child
from pdmesh.launch.plan import LaunchPlan, place
from pdmesh.recipes.sections import Resources
from pdmesh.rpc.options import listen
from pdmesh.runtime.core_sharing import SharingTerms, arrange
from pdmesh.runtime.cores import this_machine


@dataclass(frozen=True)
class Launcher:
    plan: LaunchPlan
    vocab_sizes: Mapping[str, int]
    """The size of each model's vocabulary, by its served name."""
    log_folder: Path | None
    """Without a folder, every process logs to the supervisor's standard error."""
    make_worker: Callable[..., Child] = Child
    core_sharing: Mapping[str | None, SharingTerms] = field(default_factory=dict)
    """The terms on which each worker shares cores, by its id."""

    def child(self, role: str, settings: Settings) -> Child:
        worker_id = settings.worker_id if isinstance(settings, WorkerSettings) else None
        log_file = self.log_folder / f"{worker_id or role}.log" if self.log_folder else None
        make = self.make_worker if worker_id else Child
        child = make(role, settings, self.plan.environments.get(worker_id, {}), log_file)
        if terms := self.core_sharing.get(worker_id):
            child.environment = {**child.environment, **terms.environment}
            child.inherited_descriptors.append(terms.descriptor)
        return child


def choose(
    name: str, plan: LaunchPlan, resources: Resources, log_folder: Path | None = None
) -> Launcher:
    """Returns the `local` or the `ray` launcher, after checking for common mistakes."""
    gateway = plan.gateway
    try:
        listen(gateway.host, gateway.port).close()
    except OSError as error:
        raise StartupError(f"{error.strerror}; see --host and --port") from None
    if name == "ray":
        return _on_ray(Launcher(plan, _check_models(plan), log_folder), resources)
    _check_interpreters(plan)
    vocab_sizes = _check_models(plan)
    if any(worker.num_nodes > 1 for worker in plan.workers):
        raise StartupError("ranks_per_node puts a worker on several nodes; add --launcher ray")
    _download_models(plan)
    placed = place(plan, this_machine())
    core_sharing = arrange(placed.core_sharing_workers)
    return Launcher(placed, vocab_sizes, log_folder, core_sharing=core_sharing)


def _check_interpreters(plan: LaunchPlan) -> None:
    checked = set()
    for worker in plan.workers:
        variables = plan.environments.get(worker.worker_id, {})
        case = (worker.engine, worker.engine_python, *variables.items())
        if case not in checked:
            interpreter.check(worker, {**os.environ, **variables})
            checked.add(case)


def _check_models(plan: LaunchPlan) -> dict[str, int]:
    return {
        gateway.model_name: _check_model(gateway, plan.workers_of(gateway.model_name))
        for gateway in plan.gateway.for_each_model()
    }


def _check_model(gateway: GatewaySettings, workers: list[WorkerSettings]) -> int:
    """Returns the vocabulary's size. Only the built-in engine needs a family for the model."""
    # These load numpy, which other commands don't need.
    from pdmesh.checkpoint.files import locate, read_config
    from pdmesh.checkpoint.limits import read_limits
    from pdmesh.models.families import FAMILIES, read_spec

    model = gateway.model
    overrides = gateway.model_overrides
    folder = locate(model, weights=False, revision=gateway.model_revision)
    if all(worker.engine != "pdmesh" for worker in workers):
        return read_limits(folder, model, overrides).vocab_size
    try:
        return read_spec(folder, model, overrides).config.vocab_size
    except StartupError as error:
        architectures = read_config(folder, overrides).get("architectures")
        if architectures and str(architectures[0]) not in FAMILIES:
            remedy = "vLLM may serve it, with --set workers.engine=vllm"
            raise StartupError(f"{error}; {remedy}") from None
        raise


def _download_models(plan: LaunchPlan) -> None:
    """Otherwise every worker would download its model."""
    from pdmesh.checkpoint.files import locate
    from pdmesh.models.families import fetch

    distinct = {(each.model, each.model_revision, each.engine): each for each in plan.workers}
    for worker in distinct.values():
        if worker.engine == "pdmesh":
            fetch(worker.model, worker.model_overrides, worker.model_revision)
        else:
            locate(worker.model, weights=True, revision=worker.model_revision)


def _on_ray(launcher: Launcher, resources: Resources) -> Launcher:
    try:
        from pdmesh.launch import ray_cluster
    except ImportError:
        message = "--launcher ray needs pdmesh's 'ray' extra; in a clone, run `make install-ray`"
        raise StartupError(message) from None
    placed = ray_cluster.place(launcher.plan, resources)
    make_worker = partial(ray_cluster.RayChild, cpus_per_rank=resources.reserved_cpus)
    return replace(launcher, plan=placed, make_worker=make_worker)
