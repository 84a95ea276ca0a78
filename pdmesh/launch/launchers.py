"""Chooses where a supervisor's workers run. The bootstrap and the gateway always run beside it."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pdmesh.config.roles import role_of
from pdmesh.config.settings import Settings, WorkerSettings
from pdmesh.errors import StartupError
from pdmesh.launch import interpreter, vacancies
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
    templates: Sequence[WorkerSettings]
    """The plan's workers before they were placed. A worker that is added copies one of them."""
    place_another: Callable[[WorkerSettings, Sequence[WorkerSettings]], WorkerSettings]
    """It fits a worker beside those that are running, or raises StartupError."""
    make_worker: Callable[..., Child] = Child
    core_sharing: Mapping[str | None, SharingTerms] = field(default_factory=dict)
    """The terms on which each worker shares cores, by its id."""

    def child(self, role: str, settings: Settings, template_id: str | None = None) -> Child:
        """A worker that the plan doesn't list gets the variables of the one that it copies."""
        worker_id = settings.worker_id if isinstance(settings, WorkerSettings) else None
        log_file = self.log_folder / f"{worker_id or role}.log" if self.log_folder else None
        make = self.make_worker if worker_id else Child
        environment = self.plan.environments.get(template_id or worker_id, {})
        child = make(role, settings, environment, log_file)
        if terms := self.sharing_terms(settings):
            terms.set_vacant(False)
            child.environment = {**child.environment, **terms.environment}
            child.inherited_descriptors.append(terms.descriptor)
        return child

    def sharing_terms(self, settings: Settings) -> SharingTerms | None:
        """A worker that has taken over another's cores shares them on that one's terms."""
        if not isinstance(settings, WorkerSettings):
            return None
        for planned in self.plan.core_sharing_workers:
            has_its_cores = planned.cpus is not None and planned.cpus == settings.cpus
            if has_its_cores or planned.worker_id == settings.worker_id:
                return self.core_sharing.get(planned.worker_id)
        return None

    def template(self, model_name: str, role: str) -> WorkerSettings:
        """Returns the settings of the model's first group with that role, or else of any group."""
        of_model = [each for each in self.templates if each.model_name == model_name]
        return next((each for each in of_model if role_of(each) == role), of_model[0])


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
        return _on_ray(plan, _check_models(plan, on_this_host=False), log_folder, resources)
    _check_interpreters(plan)
    vocab_sizes = _check_models(plan, on_this_host=True)
    if any(worker.num_nodes > 1 for worker in plan.workers):
        raise StartupError(
            "nnodes or ranks_per_node puts a worker on several nodes; add --launcher ray, or see "
            "`pdmesh render` and docs/deployment.md"
        )
    _download_models(plan)
    machine = this_machine()
    placed = place(plan, machine)
    place_another = partial(vacancies.place_another, machine=machine)
    core_sharing = arrange(placed.core_sharing_workers)
    return Launcher(
        placed, vocab_sizes, log_folder, plan.workers, place_another, Child, core_sharing
    )


def _check_interpreters(plan: LaunchPlan) -> None:
    checked = set()
    for worker in plan.workers:
        variables = plan.environments.get(worker.worker_id, {})
        case = (worker.engine, worker.engine_python, *variables.items())
        if case not in checked:
            interpreter.check(worker, {**os.environ, **variables})
            checked.add(case)


def _check_models(plan: LaunchPlan, on_this_host: bool) -> dict[str, int]:
    """Returns the size of each model's vocabulary. `on_this_host` is where the workers run."""
    # These load numpy, which other commands don't need.
    from pdmesh.checkpoint.files import locate
    from pdmesh.checkpoint.limits import read_limits
    from pdmesh.launch.model_check import check_model
    from pdmesh.models.select import MissingExtraError

    vocab_sizes = {}
    for gateway in plan.gateway.for_each_model():
        folder = locate(gateway.model, weights=False, revision=gateway.model_revision)
        for worker in plan.workers_of(gateway.model_name):
            if on_this_host:
                environ = {**os.environ, **plan.environments.get(worker.worker_id, {})}
                check_model(folder, worker, interpreter.find(worker, environ))
            else:
                with suppress(MissingExtraError):  # The workers' nodes may have it.
                    check_model(folder, worker)
        limits = read_limits(folder, gateway.model, gateway.model_overrides)
        vocab_sizes[gateway.model_name] = limits.vocab_size
    return vocab_sizes


def _download_models(plan: LaunchPlan) -> None:
    """Otherwise every worker would download its model."""
    from pdmesh.checkpoint.files import locate

    for model, revision in {(each.model, each.model_revision) for each in plan.workers}:
        locate(model, weights=True, revision=revision)


def _on_ray(
    plan: LaunchPlan, vocab_sizes: Mapping[str, int], log_folder: Path | None, resources: Resources
) -> Launcher:
    try:
        from pdmesh.launch import ray_cluster
    except ImportError:
        message = "--launcher ray needs pdmesh's 'ray' extra; in a clone, run `make install-ray`"
        raise StartupError(message) from None
    placed = ray_cluster.place(plan, resources)
    place_another = partial(ray_cluster.place_another, cpus_per_rank=resources.reserved_cpus)
    make_worker = partial(ray_cluster.RayChild, cpus_per_rank=resources.reserved_cpus)
    return Launcher(placed, vocab_sizes, log_folder, plan.workers, place_another, make_worker)
