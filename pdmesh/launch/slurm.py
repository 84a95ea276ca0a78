"""Renders a recipe as a Slurm batch script. Every value that enters it is quoted."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pdmesh.config.roles import role_of
from pdmesh.config.settings import DEFAULT_BOOTSTRAP_PORT, Settings, WorkerSettings, flag
from pdmesh.config.sources import secret_variables, to_flags
from pdmesh.errors import StartupError
from pdmesh.launch.plan import (
    LaunchPlan,
    expand,
    for_cluster,
    with_defaults,
    with_profiling,
    with_values,
)
from pdmesh.recipes.recipe import Recipe
from pdmesh.recipes.sections import Resources, Section

ANY_ADDRESS = "0.0.0.0"
MAX_JOB_NAME = 100

FUNCTIONS = """\
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
results=${PDMESH_RESULTS:-results/$SLURM_JOB_NAME-$SLURM_JOB_ID}
mkdir -p "$results/logs"
export PDMESH_CLUSTER_TOKEN=${PDMESH_CLUSTER_TOKEN:-$(od -An -N32 -tx1 /dev/urandom | tr -d ' \\n')}

# Usage: on NODE COMMAND...
on() { srun --overlap --nodes=1 --ntasks=1 --nodelist="${nodes[$1]}" "${container[@]}" "${@:2}"; }

# Usage: keep NAME NODE COMMAND...
# Restarts the process if it crashes while serving. Any other exit ends the job.
keep() {
  local code
  while code=0; on "${@:2}" >>"$results/logs/$1.log" 2>&1 || code=$?; do
    echo "$1 exited with code $code; see $results/logs/$1.log" >&2
    [[ $restarts == yes && -e $results/ready && $code != [23] ]] || return 1
    sleep 2
  done
}

trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
"""


@dataclass(frozen=True)
class _Placement:
    worker: WorkerSettings
    node: int
    first_gpu: int


def _place(workers: list[WorkerSettings], resources: Resources) -> list[_Placement]:
    """With GPUs a worker takes the first node with room, and otherwise the least loaded node."""
    gpus_per_node = resources.gpus_per_node
    ranks_taken = [0] * (resources.nodes or (len(workers) if gpus_per_node else 1))
    placements = {}
    for index, worker in sorted(enumerate(workers), key=lambda pair: -pair[1].num_ranks):
        if gpus_per_node:
            most_taken = gpus_per_node - worker.num_ranks
            fitting = [node for node, taken in enumerate(ranks_taken) if taken <= most_taken]
            if not fitting:
                raise StartupError(
                    f"no node has {worker.num_ranks} GPUs left for {worker.worker_id}"
                )
            node = fitting[0]
        else:
            node = ranks_taken.index(min(ranks_taken))
        placements[index] = _Placement(worker, node, ranks_taken[node])
        ranks_taken[node] += worker.num_ranks
    return [placements[index] for index in range(len(workers))]


def _directives(recipe: Recipe, ranks_by_node: Mapping[int, int]) -> list[str]:
    resources = recipe.resources
    values = {
        "job-name": re.sub(r"[^\w.-]+", "-", recipe.name, flags=re.ASCII)[:MAX_JOB_NAME],
        "nodes": resources.nodes or len(ranks_by_node),
        "ntasks-per-node": 1,
        "cpus-per-task": max(ranks_by_node.values()) * resources.reserved_cpus,
        "gpus-per-node": resources.gpus_per_node,
        "partition": resources.partition,
        "account": resources.account,
        "time": resources.time_limit,
    }
    return [f"#SBATCH --{name}={value}" for name, value in values.items() if value]


def _secret_checks(plan: LaunchPlan) -> list[str]:
    """Secrets stay out of the script, which fails unless they are in its environment."""
    processes = [plan.gateway, *plan.workers]
    names = {name for settings in processes for name in secret_variables(settings)}
    message = "is a secret of the recipe, so export it before sbatch"
    return [f': "${{{name}:?{message}}}"' for name in sorted(names)]


def _container_lines(image: str | None) -> list[str]:
    if not image:
        return ["container=()"]
    options = shlex.join([f"--container-image={image}", "--container-mount-home"])
    return [
        f"container=({options})",
        'container+=(--container-mounts="$PWD:$PWD" --container-workdir="$PWD")',
    ]


def _keep(name: str, node: int, role: str, settings: Settings, variables: Mapping[str, str]) -> str:
    """Returns the call of the script's `keep` function that runs one process."""
    command = ["pdmesh", role, *to_flags(settings)]
    if variables:
        command = ["env", *(f"{key}={value}" for key, value in variables.items()), *command]
    return shlex.join(["keep", name, str(node), *command])


def _bootstrap_and_gateway_lines(plan: LaunchPlan) -> list[str]:
    gateway = with_defaults(plan.gateway, host=ANY_ADDRESS)
    bootstrap = with_defaults(plan.bootstrap, host=ANY_ADDRESS)
    bootstrap = with_values(bootstrap, port=bootstrap.port or DEFAULT_BOOTSTRAP_PORT)
    scheme = "https" if gateway.tls_cert else "http"
    variables = plan.environments[None]
    return [
        f'export PDMESH_BOOTSTRAP="${{nodes[0]}}:{bootstrap.port}"',
        f'export PDMESH_URL="{scheme}://${{nodes[0]}}:{gateway.port}"',
        _keep("bootstrap", 0, "bootstrap", bootstrap, variables) + " &",
        _keep("gateway", 0, "gateway", gateway, variables) + " &",
    ]


def _worker_line(plan: LaunchPlan, placement: _Placement, host_ranks: int) -> str:
    worker = with_defaults(placement.worker, host=ANY_ADDRESS)
    if worker.device == "cuda":
        worker = with_values(worker, device=f"cuda:{placement.first_gpu}")
    elif not worker.device.startswith("cuda"):
        worker = with_defaults(worker, host_ranks=host_ranks)
    variables = plan.environments[worker.worker_id]
    line = _keep(str(worker.worker_id), placement.node, role_of(worker), worker, variables)
    if worker.profile_steps:
        line += ' --profile-dir="$results/profiles"'
    if placement.node == 0 and not worker.advertise_host:
        # On the bootstrap's own node, the address that faces it may be loopback.
        line += ' --advertise-host="${nodes[0]}"'
    return f"{line} &"


def _job_flags(section: Section) -> Iterator[str]:
    for name, value in section.model_dump(exclude_unset=True, exclude_none=True).items():
        if not isinstance(value, list):
            yield f"{flag(name)}={value}"
        elif value:
            yield f"{flag(name)}={','.join(map(str, value))}"


def _job_lines(recipe: Recipe) -> Iterator[str]:
    jobs = {
        "benchmark": (["bench", "sweep"], recipe.benchmark),
        "evaluation": (["eval"], recipe.evaluation),
    }
    for name, (command, section) in jobs.items():
        if section:
            flags = [f"--name={recipe.name}", *_job_flags(section)]
            line = shlex.join(["on", "0", "pdmesh", *command, *flags])
            yield f'{line} --output="$results/{name}"'


def render(recipe: Recipe) -> str:
    if recipe.profiling and recipe.profiling.type == "nsys":
        raise StartupError("nsys works with `pdmesh run`; for Slurm, --set profiling.type=torch")
    plan = expand(with_profiling(for_cluster(recipe), None))
    placements = _place(plan.workers, recipe.resources)
    ranks_by_node: Counter[int] = Counter()
    for placement in placements:
        ranks_by_node[placement.node] += placement.worker.num_ranks
    jobs = list(_job_lines(recipe))
    steps = ["on 0 pdmesh status --wait", 'touch "$results/ready"', *(jobs or ["sleep infinity"])]
    lines = [
        "#!/bin/bash",
        *_directives(recipe, ranks_by_node),
        "set -euo pipefail",
        *_secret_checks(plan),
        *_container_lines(recipe.container),
        f"restarts={'no' if jobs else 'yes'}",
        FUNCTIONS,
        *_bootstrap_and_gateway_lines(plan),
        *(_worker_line(plan, each, ranks_by_node[each.node]) for each in placements),
        "",
        "main() {",
        *(f"  {step}" for step in steps),
        "}",
        "main &",
        "wait -n  # This returns when the jobs end, or when a process can't go on.",
    ]
    return "\n".join(lines) + "\n"
