"""What the tests with real vLLM workers share."""

from tests.support import pairs
from tests.support.shared import ROOT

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
    """Does what `pairs.start_workers` does, with time for vLLM to start. Returns the processes."""
    cluster.bootstrap(lease_s=120)
    cluster.gateway()
    processes = pairs.spawn_workers(cluster, prefills, decodes, **common)
    for process in processes.values():
        await_ready(process)
    pairs.await_pairs(cluster, prefills, decodes)
    return processes


def counters(cluster, worker, *names):
    found = cluster.workers()[worker]
    return [found[name] for name in names]


def await_ready(process):
    process.expect(": ready on ", START_TIMEOUT_S)
