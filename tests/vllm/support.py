"""What the tests with real vLLM workers share."""

import contextlib
from itertools import islice

import grpc
import psutil

from pdmesh.v1.decode_pb2 import DecodeGenerateRequest
from pdmesh.v1.decode_pb2_grpc import DecodeStub
from tests.support import pairs, tiny
from tests.support.costly_grammars import GRAMMAR_HELPER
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


def check_answers_pass_a_stalled_mask(mesh, reference):
    """Freezes the grammar helpers of the worker decode-vllm in the middle of an answer."""
    sampling = {"temperature": 2, "grammar": "start: /[xy]{999}/"}
    (expected,) = pairs.ids_through(mesh, "own", "own", [[5, 6]], 12, **sampling)
    workers = mesh.workers()
    prefills = [{"incarnation": workers["prefill-vllm"]["incarnation"]}]
    request = DecodeGenerateRequest(
        token_ids=[5, 6], max_tokens=190, sampling=sampling, prefills=prefills
    )
    worker = psutil.Process(mesh.processes["decode-vllm"].popen.pid)
    with grpc.insecure_channel(workers["decode-vllm"]["address"]) as channel:
        token_ids = (reply.token.id for reply in DecodeStub(channel).Generate(request))
        found = list(islice(token_ids, 3))
        (server,) = (each for each in worker.children() if GRAMMAR_HELPER in each.cmdline())
        helpers = server.children()
        for helper in helpers:
            helper.suspend()
        try:
            pairs.check_pair(mesh, reference, "vllm", "vllm", [tiny.prompt_of(31)], 6)
            assert counters(mesh, "decode-vllm", "requests_active") != [0]
        finally:
            for helper in helpers:
                with contextlib.suppress(psutil.NoSuchProcess):  # It was unused, and has expired.
                    helper.resume()
        assert found + list(islice(token_ids, 9)) == expected
