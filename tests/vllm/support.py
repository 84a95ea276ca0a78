"""What the tests with real vLLM workers share."""

import json
import os
from pathlib import Path

from tests.support import pairs
from tests.support.processes import eventually

ROOT = Path(__file__).parents[2]
PYTHON = ROOT / ".tools/vllm/bin/python"
START_TIMEOUT_S = 400
ENVIRONMENT = {"TORCH_COMPILE_DISABLE": "1", "VLLM_HOST_IP": "127.0.0.1"}
# vLLM's CPU kernels need a head size of at least 32.
TINY_SHAPE = {"hidden_size": 128}


def vllm(page_size=32, flags="", **settings):
    """Returns the settings of a vLLM worker that starts quickly."""
    engine = {"engine": "vllm", "engine_python": PYTHON, "engine_args": f"--enforce-eager {flags}"}
    sized = {"page_size": page_size} if page_size else {}
    return {"env": ENVIRONMENT} | engine | sized | settings


def start_workers(cluster, prefills, decodes, **common):
    """`prefills` and `decodes` each map a worker's name to its settings. Returns the processes."""
    cluster.bootstrap(lease_s=120)
    cluster.gateway()
    defaults = {"max_total_tokens": 4096, "heartbeat_timeout_s": 30}
    processes = {}
    for role, workers in (("prefill", prefills), ("decode", decodes)):
        for name, settings in workers.items():
            own = defaults | common | settings
            if role == "prefill":
                del own["heartbeat_timeout_s"]
            processes[f"{role}-{name}"] = cluster.worker(f"{role}-{name}", **own)
    for process in processes.values():
        await_ready(process)
    for name in decodes:
        cluster.await_paired(f"decode-{name}", *(f"prefill-{other}" for other in prefills))
    return processes


def await_ready(process):
    def is_ready():
        has_ended = process.popen.poll() is not None
        assert not has_ended, process.output
        return ": ready on " in process.output

    eventually(is_ready, "a worker to be ready", START_TIMEOUT_S)
