"""Places a recipe's workers as `pdmesh run` would, and finds each one's costs.

Workers that fit on the calibrated machine share it, with each other and with the gateway. If they
don't fit, each gets a machine of its own, and so does the gateway.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Self

from pdmesh.config.roles import role_of, role_settings_of, with_role
from pdmesh.config.settings import GatewaySettings, WorkerSettings
from pdmesh.config.values import parse_cpus
from pdmesh.engine.sizing.pools import Sizes, choose_sizes
from pdmesh.errors import StartupError
from pdmesh.launch.plan import LaunchPlan, expand, place, with_values
from pdmesh.recipes.recipe import Recipe
from pdmesh.runtime.cores import Machine
from pdmesh.simulator import coverage
from pdmesh.simulator.costs import Costs, WorkerCosts

RECALIBRATE = "run `pdmesh calibrate` on this recipe"
OWN_MACHINES = (
    "the calibrated machine can't hold all the workers, so each is simulated on a machine of its "
    "own, with the threads that it had in calibration"
)


@dataclass(frozen=True)
class Placement:
    plan: LaunchPlan
    """Each of its workers has a number of threads."""
    is_one_machine: bool

    @classmethod
    def of(cls, recipe: Recipe, machine: Machine) -> Self:
        coverage.check_refusals(recipe)
        unplaced = expand(recipe)
        plan = place(unplaced, machine)
        workers = [with_values(each, num_threads=_threads(each, machine)) for each in plan.workers]
        num_threads = sum(worker.num_threads or 0 for worker in workers)
        num_gpus = sum(worker.num_ranks for worker in workers if worker.device != "cpu")
        if num_threads <= machine.num_threads and num_gpus <= machine.num_gpus:
            _check_pinning(workers)
            return cls(replace(plan, workers=workers), is_one_machine=True)
        workers = [
            worker.model_copy(
                update=given.model_dump(include={"host_ranks", "mem_fraction_static"})
            )
            for worker, given in zip(workers, unplaced.workers, strict=True)
        ]
        return cls(replace(plan, workers=workers, core_sharing_workers=()), is_one_machine=False)

    def neighbours_of(self, worker: WorkerSettings) -> list[WorkerSettings]:
        """Returns the workers whose steps compete with this one's for the machine's memory."""
        on_cpu = [each for each in self.plan.workers if each.device == "cpu"]
        if not (self.is_one_machine and worker in on_cpu):
            return []
        return [each for each in on_cpu if each is not worker]

    def lender_of(self, worker: WorkerSettings) -> WorkerSettings | None:
        """Returns the worker whose idle cores this one could borrow."""
        ring = self.plan.core_sharing_workers
        ids = [each.worker_id for each in ring]
        if len(ring) < 2 or worker.worker_id not in ids:
            return None
        return ring[(ids.index(worker.worker_id) + 1) % len(ring)]


def _check_pinning(workers: Sequence[WorkerSettings]) -> None:
    for first, second in combinations([worker for worker in workers if worker.cpus], 2):
        if parse_cpus(str(first.cpus)) & parse_cpus(str(second.cpus)):
            raise StartupError(
                f"{first.worker_id} and {second.worker_id} are pinned to the same CPUs, which "
                "can't be simulated; remove cpus, or give num_threads instead"
            )


def _threads(worker: WorkerSettings, machine: Machine) -> int:
    if worker.num_threads:
        return worker.num_threads
    cpus = parse_cpus(worker.cpus or "")
    return sum(not cpus.isdisjoint(core) for core in machine.cores) or len(cpus)


@dataclass(frozen=True)
class WorkerSpec:
    settings: WorkerSettings
    costs: WorkerCosts
    lender_id: str | None = None
    """The worker whose idle cores it borrows."""

    @property
    def id(self) -> str:
        return str(self.settings.worker_id)

    @cached_property
    def sizes(self) -> Sizes:
        settings = self.settings
        loaded = self.costs.loaded
        memory = loaded.memory
        if memory.is_host:
            memory = replace(memory, num_ranks=max(settings.host_ranks or 1, settings.num_ranks))
        geometry = loaded.geometries[0]
        return choose_sizes(settings, geometry, memory, loaded.weight_bytes, loaded.is_on_cpu)

    @property
    def context_length(self) -> int:
        longest = self.settings.context_length or self.costs.loaded.context_length
        return min(longest, self.sizes.kv_tokens)


@dataclass(frozen=True)
class Deployment:
    plan: LaunchPlan
    workers: Sequence[WorkerSpec]
    costs: Costs
    is_one_machine: bool
    caveats: Sequence[str]
    """What the simulation leaves out of the recipe, assumes, or must extrapolate."""

    @classmethod
    def of(cls, recipe: Recipe, costs: Costs) -> Self:
        """Raises StartupError if the recipe can't be simulated, or not from these costs."""
        placement = Placement.of(recipe, costs.machine)
        workers = [_spec(settings, placement, costs) for settings in placement.plan.workers]
        caveats = [f"the simulation leaves out {name}" for name in coverage.left_out(recipe)]
        if not placement.is_one_machine:
            caveats.append(OWN_MACHINES)
        for worker in workers:
            caveats += _extrapolations(worker)
        caveats = list(dict.fromkeys(caveats))
        return cls(placement.plan, workers, costs, placement.is_one_machine, caveats)

    @property
    def gateway(self) -> GatewaySettings:
        return self.plan.gateway

    @property
    def vocab_size(self) -> int:
        return self.workers[0].costs.loaded.vocab_size

    @property
    def context_length(self) -> int:
        """The longest that any decode worker has, which is what the gateway states."""
        decodes = [worker for worker in self.workers if role_of(worker.settings) == "decode"]
        return max(worker.context_length for worker in decodes)

    def in_role(self, worker: WorkerSpec, role: str) -> WorkerSpec:
        """The worker keeps its own settings, and takes the rest from a worker of that role."""
        others = (each.settings for each in self.workers if role_of(each.settings) == role)
        role_settings = next(map(role_settings_of, others), "")
        return replace(worker, settings=with_role(worker.settings, role, role_settings))


def _spec(settings: WorkerSettings, placement: Placement, costs: Costs) -> WorkerSpec:
    own_costs = matching_costs(settings, costs)
    loaded = own_costs.loaded
    if placement.neighbours_of(settings) and not own_costs.contention:
        raise StartupError(
            f"the costs are those of a worker with the machine to itself, and {settings.worker_id} "
            f"shares it with others; {RECALIBRATE}"
        )
    lender = placement.lender_of(settings)
    if not (lender and settings.borrow_cores and loaded.kernels.startswith("native")):
        return WorkerSpec(settings, own_costs)
    if not own_costs.borrowing:
        raise StartupError(
            f"the costs were measured without core sharing, and {settings.worker_id} borrows "
            f"cores; set workers.borrow_cores=false, or {RECALIBRATE}"
        )
    return WorkerSpec(settings, own_costs, lender.worker_id)


def matching_costs(settings: WorkerSettings, costs: Costs) -> WorkerCosts:
    wanted = coverage.measured_settings(settings)

    def differing(measured: WorkerCosts) -> list[str]:
        return [name for name, value in wanted.items() if measured.settings.get(name) != value]

    closest = min(costs.workers, key=lambda measured: len(differing(measured)))
    names = differing(closest)
    if not names:
        return closest
    differences = "; ".join(
        f"{name} is {wanted[name]}, and was {closest.settings.get(name)}" for name in names
    )
    remedy = RECALIBRATE
    if names == ["num_threads"]:
        remedy += f", or set workers.num_threads={closest.settings.get('num_threads')}"
    raise StartupError(f"the costs don't fit {settings.worker_id}: {differences}; {remedy}")


def _extrapolations(worker: WorkerSpec) -> Iterator[str]:
    limits = worker.sizes.limits
    most_rows = worker.costs.alone.rows[-1]
    wanted = {
        "chunked_prefill_size": limits.chunk_tokens,
        "max_running_requests": limits.max_running,
    }
    for name, rows in wanted.items():
        if rows > most_rows:
            yield f"{name} allows steps of {rows} tokens, and the longest timed had {most_rows}"
    if any(pool.window for pool in worker.costs.loaded.geometries[0].pools):
        yield "attention's cost is taken to grow evenly with the context, despite sliding windows"
