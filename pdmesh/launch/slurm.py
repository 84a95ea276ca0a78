"""Renders a recipe as a Slurm batch script. Every value that enters it is quoted."""

import itertools
import re
import shlex
from collections.abc import Iterator, Mapping

from pdmesh.config.roles import role_of
from pdmesh.config.settings import DEFAULT_BOOTSTRAP_PORT, Settings, WorkerSettings, flag
from pdmesh.config.sources import secret_variables, to_flags
from pdmesh.errors import StartupError
from pdmesh.launch.placement import Placement, Slot, place_on_nodes
from pdmesh.launch.plan import (
    LaunchPlan,
    expand,
    for_cluster,
    with_defaults,
    with_profiling,
    with_values,
)
from pdmesh.recipes.recipe import Recipe
from pdmesh.recipes.sections import Section

ANY_ADDRESS = "0.0.0.0"
MAX_JOB_NAME = 100
SERVICES_MEMORY_GB = 4
"""The bootstrap, the gateway and the benchmark share this much with the workers of a node."""
PATH_SETTINGS = {
    *("model", "chat_template", "rdma_devices", "trace", "data", "shots_data"),
    *("tls_cert", "tls_key", "cluster_tls_cert", "cluster_tls_key", "cluster_tls_ca"),
}
ENROOT_DEVICES = {
    "NVIDIA_VISIBLE_DEVICES": "all",
    "NVIDIA_DRIVER_CAPABILITIES": "compute,utility",
    "MELLANOX_VISIBLE_DEVICES": "all",
}
"""Without these variables, enroot gives a container no GPU and no RDMA device."""

FUNCTIONS = """\
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
results=${PDMESH_RESULTS:-results/$SLURM_JOB_NAME-$SLURM_JOB_ID}
mkdir -p "$results/logs"
export PDMESH_CLUSTER_TOKEN=${PDMESH_CLUSTER_TOKEN:-$(od -An -N32 -tx1 /dev/urandom | tr -d ' \\n')}

# Usage: start NODE COMMAND...
# The shell that calls it becomes srun, so that a signal reaches the command.
start() {
  exec srun --overlap --nodes=1 --ntasks=1 --nodelist="${nodes[$1]}" "${container[@]}" "${@:2}"
}
on() { (start "$@"); }

# Usage: keep NAME COMMAND...
# Restarts the command if it crashes while serving. Any other exit ends the job.
keep() {
  local code
  while code=0; ("${@:2}") >>"$results/logs/$1.log" 2>&1 || code=$?; do
    echo "$1 exited with code $code; see $results/logs/$1.log" >&2
    [[ $restarts == yes && -e $results/ready && $code != [23] ]] || return 1
    sleep 2
  done
}

# Waits for the first of a worker's nodes to exit. The others then exit too, unless they are frozen.
await_nodes() {
  local code=0
  wait -n || code=$?
  for _ in {1..10}; do [[ -z $(jobs -pr) ]] || sleep 0.5; done
  kill $(jobs -pr) 2>/dev/null || true
  wait
  return $code
}

trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
"""


def _directives(recipe: Recipe, ranks_by_node: Mapping[int, int]) -> list[str]:
    resources = recipe.resources
    most_ranks = max(ranks_by_node.values())
    memory = "0" if resources.gpus_per_node else None  # To Slurm, 0 is all of a node's memory.
    if resources.memory_per_rank_gb:
        memory = f"{most_ranks * resources.memory_per_rank_gb + SERVICES_MEMORY_GB}G"
    values = {
        "job-name": re.sub(r"[^\w.-]+", "-", recipe.name, flags=re.ASCII)[:MAX_JOB_NAME],
        "nodes": resources.nodes or len(ranks_by_node),
        "ntasks-per-node": 1,
        "cpus-per-task": most_ranks * resources.reserved_cpus,
        "gpus-per-node": resources.gpus_per_node,
        "mem": memory,
        "partition": resources.partition,
        "account": resources.account,
        "time": resources.time_limit,
    }
    lines = [f"#SBATCH --{name}={value}" for name, value in values.items() if value]
    return [*lines, "#SBATCH --exclusive"] if resources.gpus_per_node else lines


def _secret_checks(plan: LaunchPlan) -> list[str]:
    """Secrets stay out of the script, which fails unless they are in its environment."""
    processes = [plan.gateway, *plan.workers]
    names = {name for settings in processes for name in secret_variables(settings)}
    message = "is a secret of the recipe, so export it before sbatch"
    return [f': "${{{name}:?{message}}}"' for name in sorted(names)]


def _named_paths(recipe: Recipe) -> list[str]:
    """Returns the values that may be paths. The script mounts those that turn out to exist."""
    paths: list[str | None] = []
    processes = [*recipe.gateway.for_each_model(), *recipe.processes.values()]
    for section in filter(None, [*processes, recipe.benchmark, recipe.evaluation]):
        paths += section.model_dump(include=PATH_SETTINGS).values()
    return sorted({path for path in paths if path and path.startswith(("/", ".."))})


def _container_lines(recipe: Recipe) -> list[str]:
    if not recipe.container:
        return ["container=()"]
    options = shlex.join([f"--container-image={recipe.container}", "--container-mount-home"])
    paths = " ".join(['"$results"', '"${HF_HOME:-}"', *map(shlex.quote, _named_paths(recipe))])
    devices = ENROOT_DEVICES if recipe.resources.gpus_per_node else {}
    return [
        *(f'export {name}="${{{name}:-{value}}}"' for name, value in devices.items()),
        'mounts="$PWD:$PWD"',
        f"for path in {paths}; do",
        '  path=$(realpath -qse -- "$path") || continue',
        '  [[ $path/ == "$PWD"/* ]] || mounts+=",$path:$path"',
        "done",
        f'container=({options} --container-mounts="$mounts" --container-workdir="$PWD")',
    ]


def _start(node: int, role: str, settings: Settings, variables: Mapping[str, str]) -> str:
    """Returns the call of the script's `start` function that runs one process."""
    command = ["pdmesh", role, *to_flags(settings)]
    if variables:
        command = ["env", *(f"{key}={value}" for key, value in variables.items()), *command]
    return shlex.join(["start", str(node), *command])


def _bootstrap_and_gateway_lines(plan: LaunchPlan) -> list[str]:
    gateway = with_defaults(plan.gateway, host=ANY_ADDRESS)
    bootstrap = with_defaults(plan.bootstrap, host=ANY_ADDRESS)
    bootstrap = with_values(bootstrap, port=bootstrap.port or DEFAULT_BOOTSTRAP_PORT)
    scheme = "https" if gateway.tls_cert else "http"
    variables = plan.environments[None]
    return [
        f'export PDMESH_BOOTSTRAP="${{nodes[0]}}:{bootstrap.port}"',
        f'export PDMESH_URL="{scheme}://${{nodes[0]}}:{gateway.port}"',
        f"keep bootstrap {_start(0, 'bootstrap', bootstrap, variables)} &",
        f"keep gateway {_start(0, 'gateway', gateway, variables)} &",
    ]


def _start_node(plan: LaunchPlan, worker: WorkerSettings, slot: Slot, host_ranks: int) -> str:
    worker = with_defaults(worker, host=ANY_ADDRESS)
    if worker.device == "cuda":
        worker = with_values(worker, device=f"cuda:{slot.first_gpu}")
    elif not worker.device.startswith("cuda"):
        worker = with_defaults(worker, host_ranks=host_ranks)
    line = _start(slot.node, role_of(worker), worker, plan.environments[worker.worker_id])
    if worker.profile_steps:
        line += ' --profile-dir="$results/profiles"'
    if slot.node == 0 and not worker.advertise_host:
        # On the bootstrap's own node, the address that faces it may be loopback.
        line += ' --advertise-host="${nodes[0]}"'
    return line


def _worker_lines(plan: LaunchPlan, placement: Placement) -> Iterator[str]:
    """A worker that spans nodes is a function, so that all its nodes are restarted together."""
    host_ranks = placement.ranks_by_node
    ports_taken: set[tuple[int, int]] = set()
    for index, (worker, slots) in enumerate(zip(plan.workers, placement.slots, strict=True)):
        name = shlex.quote(str(worker.worker_id))
        first = slots[0]
        if len(slots) == 1:
            yield f"keep {name} {_start_node(plan, worker, first, host_ranks[first.node])} &"
            continue
        ports = itertools.count(worker.dist_init_port)
        port = next(port for port in ports if (first.node, port) not in ports_taken)
        ports_taken.add((first.node, port))
        yield f"worker_{index}() {{"
        for node_rank, slot in enumerate(slots):
            own = with_values(worker, nnodes=len(slots), node_rank=node_rank, dist_init_port=port)
            line = _start_node(plan, own, slot, host_ranks[slot.node])
            line += f' --dist-init-addr="${{nodes[{first.node}]}}"'
            if node_rank:
                line += f' >>"$results/logs/"{name}.node-{node_rank}.log 2>&1'
            yield f"  {line} &"
        yield "  await_nodes"
        yield "}"
        yield f"keep {name} worker_{index} &"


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
    placement = place_on_nodes(plan.workers, recipe.resources)
    jobs = list(_job_lines(recipe))
    steps = ["on 0 pdmesh status --wait", 'touch "$results/ready"', *(jobs or ["sleep infinity"])]
    lines = [
        "#!/bin/bash",
        *_directives(recipe, placement.ranks_by_node),
        "set -euo pipefail",
        *_secret_checks(plan),
        f"restarts={'no' if jobs else 'yes'}",
        FUNCTIONS,
        *_container_lines(recipe),
        *_bootstrap_and_gateway_lines(plan),
        *_worker_lines(plan, placement),
        "",
        "main() {",
        *(f"  {step}" for step in steps),
        "}",
        "main &",
        "wait -n  # This returns when the jobs end, or when a process can't go on.",
    ]
    return "\n".join(lines) + "\n"
