"""What the tests with real vLLM workers share."""

from pathlib import Path

from tests.support.processes import eventually

ROOT = Path(__file__).parents[2]
PYTHON = ROOT / ".tools/vllm/bin/python"
NEWEST_WHEELS = ROOT / ".tools/vllm/newest"
TORCHVISION = ROOT / ".tools/vllm/torchvision"
FOREIGN_MODEL = "openai-community/gpt2"
"""pdmesh has no family for its architecture."""
START_TIMEOUT_S = 400
ENVIRONMENT = {"TORCH_COMPILE_DISABLE": "1", "VLLM_HOST_IP": "127.0.0.1"}
ENGINE = {"engine": "vllm", "engine_python": PYTHON, "engine_args": "--enforce-eager"}
WITH_TORCHVISION = ENVIRONMENT | {"PYTHONPATH": f"{ROOT}/tests/vllm/vision:{TORCHVISION}"}
# vLLM's CPU kernels need a head size of at least 32.
TINY_SHAPE = {"hidden_size": 128}


def vllm(page_size=32, flags="", **settings):
    """Returns the settings of a vLLM worker that starts quickly."""
    engine = ENGINE | {"engine_args": f"{ENGINE['engine_args']} {flags}"}
    sized = {"page_size": page_size} if page_size else {}
    return {"env": ENVIRONMENT} | engine | sized | settings


def faulty_vllm(folder, page_size=32, flags="", **settings):
    """Returns the settings of a vLLM worker whose faults are switched by files in `folder`."""
    extension = "--worker-extension-cls tests.vllm.faulty.Faults"
    env = ENVIRONMENT | {"FAULTS": str(folder), "PYTHONPATH": str(ROOT)}
    return vllm(page_size, f"{extension} {flags}", **{"env": env} | settings)


def start_workers(cluster, prefills, decodes, **common):
    """`prefills` and `decodes` each map a worker's name to its settings. Returns the processes."""
    cluster.bootstrap(lease_s=120)
    cluster.gateway()
    processes = {}
    for role, workers in (("prefill", prefills), ("decode", decodes)):
        for name, settings in workers.items():
            own = {"max_total_tokens": 4096} | common | settings
            own = {key: value for key, value in own.items() if value is not None}
            processes[f"{role}-{name}"] = cluster.worker(f"{role}-{name}", **own)
    for process in processes.values():
        await_ready(process)
    for name in decodes:
        cluster.await_paired(f"decode-{name}", *(f"prefill-{other}" for other in prefills))
    return processes


def counters(cluster, worker, *names):
    found = cluster.workers()[worker]
    return [found[name] for name in names]


def await_ready(process):
    def is_ready():
        has_ended = process.popen.poll() is not None
        assert not has_ended, process.output
        return ": ready on " in process.output

    eventually(is_ready, "a worker to be ready", START_TIMEOUT_S)
