"""Finds cores and GPUs for one more worker, on a machine where others are running."""

from collections.abc import Sequence

from pdmesh.config.settings import WorkerSettings
from pdmesh.config.values import parse_cpus
from pdmesh.errors import StartupError
from pdmesh.launch.gpus import gpus_of
from pdmesh.launch.plan import on_device, with_defaults, with_values
from pdmesh.runtime.cores import Machine


def place_another(
    worker: WorkerSettings, running: Sequence[WorkerSettings], machine: Machine
) -> WorkerSettings:
    """The running workers keep what they have. Raises StartupError if no GPUs are free."""
    worker = on_device(worker, machine.num_gpus)
    cpu_ranks = sum(each.num_ranks for each in [*running, worker] if each.device == "cpu")
    worker = with_defaults(worker, host_ranks=cpu_ranks or None)
    if worker.cpus is None and worker.num_threads is None:
        worker = _with_cores(worker, running, machine)
    if worker.device == "cuda":
        worker = _with_gpus(worker, running, machine)
    return worker


def _with_cores(
    worker: WorkerSettings, running: Sequence[WorkerSettings], machine: Machine
) -> WorkerSettings:
    """It takes cores that a removed worker has left. Without any, it shares all of them."""
    running_ranks = sum(each.num_ranks for each in running)
    if running and all(each.cpus for each in running):
        taken = set().union(*(parse_cpus(str(each.cpus)) for each in running))
        free = [core for core in machine.cores if taken.isdisjoint(core)]
        if len(free) >= worker.num_ranks:
            cores_per_rank = max(1, (len(machine.cores) - len(free)) // running_ranks)
            cores = free[: cores_per_rank * worker.num_ranks]
            cpus = ",".join(str(cpu) for core in cores for cpu in core)
            return with_values(worker, cpus=cpus, num_threads=len(cores))
    share = machine.num_threads * worker.num_ranks // (running_ranks + worker.num_ranks)
    return with_values(worker, num_threads=max(worker.num_ranks, share))


def _with_gpus(
    worker: WorkerSettings, running: Sequence[WorkerSettings], machine: Machine
) -> WorkerSettings:
    taken = {gpu for each in running for gpu in gpus_of(each)}
    for first in range(machine.num_gpus - worker.num_ranks + 1):
        if taken.isdisjoint(range(first, first + worker.num_ranks)):
            return with_values(worker, device=f"cuda:{first}")
    raise StartupError(
        f"{worker.worker_id} needs {worker.num_ranks} GPUs in a row, and running workers have "
        f"{len(taken)} of this machine's {machine.num_gpus}; remove or switch a worker instead"
    )
