"""Where a supervisor's workers run. The bootstrap and the gateway always run beside it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from pdmesh.config.settings import Settings, WorkerSettings
from pdmesh.errors import StartupError
from pdmesh.launch.child import Child
from pdmesh.launch.cores import this_machine
from pdmesh.launch.loans import Terms, arrange
from pdmesh.launch.plan import Plan, place
from pdmesh.recipes.sections import Resources
from pdmesh.rpc.options import listen


@dataclass(frozen=True)
class Launcher:
    plan: Plan
    vocab_size: int
    log_folder: Path | None
    """Without one, every process writes to this one's standard error."""
    worker_kind: Callable[..., Child] = Child
    loans: Mapping[str | None, Terms] = field(default_factory=dict)

    def child(self, role: str, settings: Settings) -> Child:
        name = settings.worker_id if isinstance(settings, WorkerSettings) else None
        log_file = self.log_folder and self.log_folder / f"{name or role}.log"
        kind = self.worker_kind if name else Child
        child = kind(role, settings, self.plan.environments.get(name, {}), log_file)
        if terms := self.loans.get(name):
            child.environment = {**child.environment, **terms.environment}
            child.descriptors.append(terms.descriptor)
        return child


def choose(name: str, plan: Plan, resources: Resources, log_folder: Path | None = None) -> Launcher:
    """Finds the common mistakes before anything starts."""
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
        try:
            from pdmesh.launch import ray_cluster
        except ImportError:
            raise StartupError("--launcher ray needs pdmesh's 'ray' extra") from None
        placed, worker_kind = ray_cluster.connect(plan, resources)
        return replace(launcher, plan=placed, worker_kind=worker_kind)
    if any(worker.num_nodes > 1 for worker in plan.workers):
        raise StartupError("ranks_per_node puts a worker on several nodes; add --launcher ray")
    for model, worker in {worker.model: worker for worker in plan.workers}.items():
        fetch(model, worker.model_overrides)  # So that it is downloaded once.
    placed = place(plan, this_machine())
    return replace(launcher, plan=placed, loans=arrange(placed.lenders))
