"""Chooses where a supervisor's workers run. The bootstrap and the gateway always run beside it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from pdmesh.config.settings import Settings, WorkerSettings
from pdmesh.errors import StartupError
from pdmesh.launch.child import Child
from pdmesh.launch.plan import LaunchPlan, place
from pdmesh.recipes.sections import Resources
from pdmesh.rpc.options import listen
from pdmesh.runtime.core_sharing import SharingTerms, arrange
from pdmesh.runtime.cores import this_machine


@dataclass(frozen=True)
class Launcher:
    plan: LaunchPlan
    vocab_size: int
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
    # These load numpy, which other commands don't need.
    from pdmesh.checkpoint.files import locate
    from pdmesh.models.families import fetch, read_spec

    gateway = plan.gateway
    try:
        listen(gateway.host, gateway.port).close()
    except OSError as error:
        raise StartupError(f"{error.strerror}; see --host and --port") from None
    spec = read_spec(locate(gateway.model, weights=False), gateway.model, gateway.model_overrides)
    launcher = Launcher(plan, spec.config.vocab_size, log_folder)
    if name == "ray":
        return _on_ray(launcher, resources)
    if any(worker.num_nodes > 1 for worker in plan.workers):
        raise StartupError("ranks_per_node puts a worker on several nodes; add --launcher ray")
    for model, worker in {worker.model: worker for worker in plan.workers}.items():
        fetch(model, worker.model_overrides)  # Otherwise every worker would download it.
    placed = place(plan, this_machine())
    return replace(launcher, plan=placed, core_sharing=arrange(placed.core_sharing_workers))


def _on_ray(launcher: Launcher, resources: Resources) -> Launcher:
    try:
        from pdmesh.launch import ray_cluster
    except ImportError:
        message = "--launcher ray needs pdmesh's 'ray' extra; in a clone, run `make install-ray`"
        raise StartupError(message) from None
    placed = ray_cluster.place(launcher.plan, resources)
    make_worker = partial(ray_cluster.RayChild, cpus_per_rank=resources.reserved_cpus)
    return replace(launcher, plan=placed, make_worker=make_worker)
