"""A recipe as a Slurm batch script. Every value that enters it is quoted."""

import re
import shlex
from collections.abc import Iterator, Mapping

from pdmesh.config.settings import DEFAULT_BOOTSTRAP_PORT, Settings, WorkerSettings, flag
from pdmesh.config.sources import secret_variables, to_flags
from pdmesh.errors import StartupError
from pdmesh.launch.plan import changed, expand, for_cluster, role_of, with_defaults, with_profiling
from pdmesh.recipes.recipe import Recipe
from pdmesh.recipes.sections import Section

FUNCTIONS = """\
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
results=${PDMESH_RESULTS:-results/$SLURM_JOB_NAME-$SLURM_JOB_ID}
mkdir -p "$results/logs"
export PDMESH_CLUSTER_TOKEN=${PDMESH_CLUSTER_TOKEN:-$(od -An -N32 -tx1 /dev/urandom | tr -d ' \\n')}

# Usage: on NODE COMMAND...
on() { srun --overlap --nodes=1 --ntasks=1 --nodelist="${nodes[$1]}" "${container[@]}" "${@:2}"; }

# Usage: keep NAME NODE COMMAND...
# Starts it again if it crashes while serving. Any other end ends the job.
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


def _place(workers: list[WorkerSettings], recipe: Recipe) -> tuple[list[tuple[int, int]], int]:
    """Each worker's node and first GPU, and the number of nodes."""
    per_node, wanted = recipe.resources.gpus_per_node, recipe.resources.nodes
    used, places = [0] * (wanted or (len(workers) if per_node else 1)), {}
    for index, worker in sorted(enumerate(workers), key=lambda pair: -pair[1].num_ranks):
        fitting = [n for n, taken in enumerate(used) if taken + worker.num_ranks <= per_node]
        if per_node and not fitting:
            raise StartupError(f"no node has {worker.num_ranks} GPUs left for {worker.worker_id}")
        node = fitting[0] if per_node else used.index(min(used))
        places[index] = node, used[node]
        used[node] += worker.num_ranks
    return [places[index] for index in range(len(workers))], wanted or sum(map(bool, used))


def _job_flags(section: Section) -> list[str]:
    values = section.model_dump(exclude_unset=True, exclude_none=True).items()
    return [
        f"{flag(k)}={','.join(map(str, v)) if isinstance(v, list) else v}"
        for k, v in values
        if v != []
    ]


def _keep(name: str, node: int, role: str, settings: Settings, variables: Mapping[str, str]) -> str:
    environment = (
        ["env", *(f"{key}={value}" for key, value in variables.items())] if variables else []
    )
    line = shlex.join(["keep", name, str(node), *environment, "pdmesh", role, *to_flags(settings)])
    if isinstance(settings, WorkerSettings) and settings.profile_steps:
        line += ' --profile-dir="$results/profiles"'
    if isinstance(settings, WorkerSettings) and not (node or settings.advertise_host):
        line += (
            ' --advertise-host="${nodes[0]}"'  # There, loopback may be what faces the bootstrap.
        )
    return f"{line} &"


def _jobs(recipe: Recipe) -> Iterator[str]:
    jobs = {
        "benchmark": (["bench", "sweep"], recipe.benchmark),
        "evaluation": (["eval"], recipe.evaluation),
    }
    for name, (command, section) in jobs.items():
        if section:
            line = shlex.join(
                ["on", "0", "pdmesh", *command, f"--name={recipe.name}", *_job_flags(section)]
            )
            yield f'{line} --output="$results/{name}"'


def render(recipe: Recipe) -> str:
    if recipe.profiling and recipe.profiling.type == "nsys":
        raise StartupError("nsys works with `pdmesh run`; for Slurm, --set profiling.type=torch")
    resources, plan = recipe.resources, expand(with_profiling(for_cluster(recipe), None))
    places, num_nodes = _place(plan.workers, recipe)
    ranks = [
        sum(w.num_ranks for w, (at, _) in zip(plan.workers, places, strict=True) if at == n)
        for n in range(num_nodes)
    ]
    directives = {
        "job-name": re.sub(r"[^\w.-]+", "-", recipe.name, flags=re.ASCII)[:100],
        "nodes": num_nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": max(ranks) * resources.reserved_cpus,
        "gpus-per-node": resources.gpus_per_node,
        "partition": resources.partition,
        "account": resources.account,
        "time": resources.time_limit,
    }
    gateway = with_defaults(plan.gateway, host="0.0.0.0")
    bootstrap = changed(plan.bootstrap, port=plan.bootstrap.port or DEFAULT_BOOTSTRAP_PORT)
    secrets = {name for own in (gateway, *plan.workers) for name in secret_variables(own)}
    container = (
        [f"--container-image={recipe.container}", "--container-mount-home"]
        if recipe.container
        else []
    )
    jobs, shared = list(_jobs(recipe)), plan.environments[None]
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH --{name}={value}" for name, value in directives.items() if value),
        "set -euo pipefail",
        *(
            f': "${{{name}:?is a secret of the recipe, so export it before sbatch}}"'
            for name in sorted(secrets)
        ),
        f"container=({shlex.join(container)})",
        *(
            ['container+=(--container-mounts="$PWD:$PWD" --container-workdir="$PWD")']
            if container
            else []
        ),
        f"restarts={'no' if jobs else 'yes'}",
        FUNCTIONS,
        f'export PDMESH_BOOTSTRAP="${{nodes[0]}}:{bootstrap.port}"',
        f'export PDMESH_URL="{"https" if gateway.tls_cert else "http"}://${{nodes[0]}}:{gateway.port}"',
        _keep("bootstrap", 0, "bootstrap", with_defaults(bootstrap, host="0.0.0.0"), shared),
        _keep("gateway", 0, "gateway", gateway, shared),
    ]
    for worker, (node, gpu) in zip(plan.workers, places, strict=True):
        own = with_defaults(worker, host="0.0.0.0")
        own = (
            changed(own, device=f"cuda:{gpu}")
            if own.device == "cuda"
            else with_defaults(own, host_ranks=ranks[node])
        )
        lines.append(
            _keep(str(own.worker_id), node, role_of(own), own, plan.environments[own.worker_id])
        )
    steps = ["on 0 pdmesh status --wait", 'touch "$results/ready"', *(jobs or ["sleep infinity"])]
    lines += ["", "main() {", *(f"  {step}" for step in steps), "}"]
    lines += ["main &", "wait -n  # For the job, or for the first process that can't go on."]
    return "\n".join(lines) + "\n"
