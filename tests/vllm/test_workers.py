"""Starting vLLM workers: what their settings do, what is refused, and failover between them."""

import itertools
import json
import time

import pytest
from safetensors.torch import load_file, save_file

from pdmesh.errors import RefusedError, StartupError
from tests.support import pairs, tiny
from tests.support.fault_mesh import FaultyMesh
from tests.support.processes import PDMESH, Cluster, Process, events, streamed_ids
from tests.vllm.support import (
    ENVIRONMENT,
    PYTHON,
    ROOT,
    START_TIMEOUT_S,
    TINY_SHAPE,
    await_ready,
    counters,
    faulty_vllm,
    start_workers,
    vllm,
)

pytestmark = pytest.mark.slow

RECIPE = ROOT / "recipes/smollm2-135m/bf16/disaggregated/vllm-1p1d.yaml"


def refusal(model, **settings):
    with Cluster(model) as mesh:
        mesh.bootstrap()
        worker = mesh.worker("decode-0", max_total_tokens=8192, **settings)
        assert worker.wait() == StartupError.exit_code
        return worker.output.rpartition("ERROR   decode")[2]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"engine": "vllm"}, "set engine_python to a Python that has both"),
        (vllm(flags="--no-such-flag"), "unrecognized arguments: --no-such-flag"),
        (vllm(device="cuda"), "this vLLM is built for cpu"),
        (vllm(kv_cache_dtype="float16"), "in the model's type, which is float32"),
        (vllm(flags="--kv-cache-dtype fp8_e5m2", dtype="bfloat16"), "of the type fp8_e5m2"),
        (vllm(context_length=5000), "max_model_len"),
    ],
    ids=["no vllm", "flag", "device", "wide type", "narrow type", "context"],
)
def test_what_vllm_or_the_handoff_cannot_do_is_refused_by_name(model, settings, cause):
    assert cause in refusal(model, **settings)


def test_a_recurrent_state_of_another_kind_is_refused_by_name(tmp_path):
    layers = {
        "layer_types": ["conv", "full_attention", "conv"],
        "hidden_size": 128,
        "conv_dim": 128,
    }
    folder = tiny.save_model(tmp_path, "Lfm2", block_dim=128, **layers)
    assert "the recurrent state of a ShortConv" in refusal(folder, **vllm(None))


def test_the_engines_do_not_pair_on_an_architecture_that_they_may_cache_differently(model):
    with Cluster(model) as mesh:
        mesh.bootstrap()
        await_ready(mesh.worker("prefill-0"))
        other = vllm(flags="--model-impl transformers", max_total_tokens=1024)
        worker = mesh.worker("decode-0", **other)
        assert worker.popen.wait(START_TIMEOUT_S) == RefusedError.exit_code
        assert "fingerprint.kv_form" in worker.output


def test_a_speculating_worker_decodes_alike_and_says_what_it_lacks(tmp_path):
    folder = tiny.save_model(tmp_path, **TINY_SHAPE)
    # With large embeddings a token mostly decides the next, so that answers repeat themselves.
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"] * 128
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    reference = tiny.Reference(folder)
    with Cluster(folder) as mesh:
        start_workers(mesh, {0: {}}, {0: vllm(speculative_algorithm="ngram")})
        prompts = [[5, 6, 7] * 11, [9] * 64, tiny.prompt_of(31)]
        assert mesh.tokens_at_once(prompts, 300) == [reference.greedy(p, 300) for p in prompts]
        mesh.await_idle()
        checked, accepted = counters(mesh, "decode-0", "guesses_checked", "guesses_accepted")
        assert 0 < accepted < checked
        assert "grammar" in mesh.workers()["decode-0"]["missing_features"]


def test_a_stream_outlives_two_decode_workers_on_either_engine(model, tmp_path):
    prompt = tiny.prompt_of(100)
    sampled = {"temperature": 1, "seed": 5, "frequency_penalty": 0.5, "repetition_penalty": 1.2}
    with FaultyMesh(model, tmp_path, "grpc") as mesh:
        decodes = {"a": faulty_vllm(tmp_path, 32), "b": faulty_vllm(tmp_path, 128)}
        decodes["own"] = mesh.worker_options
        processes = start_workers(mesh, {0: vllm()}, decodes)
        (expected,) = pairs.ids_through(mesh, 0, "own", [prompt], 120, **sampled)
        time.sleep(0.5)  # The gateway now knows that the built-in engine has the prefix.
        with mesh.fault("slow"):
            stream = events(mesh.request(prompt, 120, stream=True, **sampled))
            received = []
            killed = []
            for _ in range(2):
                received += itertools.islice(stream, 20)
                active = {name for name, w in mesh.workers().items() if w["requests_active"]}
                (name,) = active - {"prefill-0", *killed}
                processes[name].popen.kill()
                killed.append(name)
        assert streamed_ids([*received, *stream]) == expected
        assert killed[0] == "decode-own"


def test_the_projects_vllm_recipe_runs(tmp_path):
    command = [*PDMESH, "run", RECIPE, "--output", tmp_path]
    with Process(command, ENVIRONMENT | {"PDMESH_ENGINE_PYTHON": str(PYTHON)}) as run:
        assert run.popen.wait(START_TIMEOUT_S) == 0
    result = json.loads(next(tmp_path.rglob("result.json")).read_text())
    assert [point["requests"] for point in result["benchmark"]["points"]] == [2, 8]
