"""One recipe serves two models with different tokenizers, each as if it were alone."""

import json
import os
import shutil
import signal

import pytest
import yaml

from pdmesh import client as sdk
from tests.support.processes import Up, events, eventually, run_cli

CHAT = "/v1/chat/completions"
GREEDY = {"max_tokens": 12, "temperature": 0}
HELLO = [{"role": "user", "content": "hello"}]


def save_recipe(folder, tiny_model, scripted_model, **keys):
    tiny = {"model": str(tiny_model), "served_model_name": "tiny", "local_prefill": "never"}
    scripted = {"model": str(scripted_model), "served_model_name": "scripted"}
    recipe = {
        "version": 1,
        "workers": {"transport": "grpc"},
        "prefill": tiny,
        "decode": dict(tiny),
        "aggregated": scripted,
        **keys,
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    return folder / "recipe.yaml"


def answers(mesh, name):
    """Returns what a model says to one chat: whole, streamed, and over gRPC."""
    body = {"model": name, "messages": HELLO, "return_token_ids": True, **GREEDY}
    whole = mesh.post(CHAT, **body).json()
    *chunks, _ = events(mesh.post(CHAT, stream=True, **body))
    with sdk.Client(mesh.get("/mesh").json()["grpc"], timeout_s=60) as client:
        over_grpc = client.generate(HELLO, model=name, **GREEDY)
    return {
        "model": whole["model"],
        "choices": whole["choices"],
        "prompt_tokens": whole["usage"]["prompt_tokens"],
        "streamed": "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks),
        "grpc": (over_grpc.text, [token.id for token in over_grpc.tokens]),
    }


def test_each_model_answers_as_it_does_alone_and_outlives_the_others_workers(
    mesh, scripted_mesh, model, scripted_model, tmp_path
):
    alone = {"tiny": answers(mesh, "tiny"), "scripted": answers(scripted_mesh, "scripted")}
    assert alone["tiny"]["prompt_tokens"] != alone["scripted"]["prompt_tokens"]
    doomed = shutil.copytree(model, tmp_path / "tiny")
    with Up.of_recipe(save_recipe(tmp_path, doomed, scripted_model)) as both:
        assert "serving tiny, scripted" in both.output
        assert [card["id"] for card in both.get("/v1/models").json()["data"]] == list(alone)
        with sdk.Client(both.get("/mesh").json()["grpc"], timeout_s=60) as client:
            assert [each.id for each in client.models()] == list(alone)
        for name, expected in alone.items():
            assert answers(both, name) == expected
            num_tokens = 3 * len(expected["grpc"][1])
            assert both.metric("pdmesh_answer_tokens_total", model=name) == num_tokens
            assert both.metric("pdmesh_time_to_first_token_seconds_count", model=name) == 3
        assert both.metric("pdmesh_kv_transfer_bytes_sum", model="tiny") > 0
        assert both.metric("pdmesh_kv_transfer_bytes_sum", model="scripted") == 0
        recent = [answer["model"] for answer in both.get("/requests").json()["requests"]]
        assert recent == 3 * ["scripted"] + 3 * ["tiny"]
        assert list(both.post("/flush_cache?model=scripted").json()["pages_freed"]) == [
            "aggregated-0"
        ]
        assert len(both.post("/flush_cache").json()["pages_freed"]) == 3

        (doomed / "model.safetensors").unlink()  # `up` then can't restart the workers.
        for worker in both.workers().values():
            if worker["model"] == "tiny":
                os.kill(worker["pid"], signal.SIGKILL)
        eventually(lambda: both.get("/ready?model=tiny").status_code == 503, "the outage")
        assert both.post(CHAT, model="tiny", messages=HELLO).status_code == 503
        assert answers(both, "scripted") == alone["scripted"]
        assert both.is_ready()
        assert [both.metric("pdmesh_model_ready", model=name) for name in alone] == [0, 1]
        assert both.metric("pdmesh_request_errors_total", model="tiny", code="unavailable") == 1
        assert both.metric("pdmesh_request_errors_total", model="scripted") == 0


@pytest.mark.slow
def test_commands_choose_a_model_and_each_model_has_its_own_template(
    model, scripted_model, tmp_path
):
    recipe = save_recipe(tmp_path, model, scripted_model)
    own_template = "--set=aggregated.chat_template={{ messages[0].content }}<|say result|>"
    with Up.of_recipe(recipe, own_template) as both:
        url = f"--url={both.url}"
        assert run_cli("chat", url, "--model=scripted", "hi").stdout == "It is sunny in Paris.\n"
        tokens = both.post("/tokenize", model="tiny", messages=HELLO).json()["tokens"]
        assert both.post("/detokenize", tokens=tokens).json()["prompt"].endswith("assistant\n")
        status = run_cli("status", url)
        assert (status.returncode, "\nscripted: ready\n" in status.stdout) == (0, True)
        load = ["--requests=1", "--input-len=8", "--output-len=2", "--vocab-size=300"]
        assert "the first of tiny, scripted" in run_cli("bench", "serve", url, *load).stderr
        refused = run_cli("bench", "sweep", url, "--model=other", *load)
        assert (refused.returncode, "tiny, scripted, and not other" in refused.stderr) == (2, True)


@pytest.mark.slow
def test_run_measures_the_model_that_the_benchmark_names(model, scripted_model, tmp_path):
    benchmark = {"model": "scripted", "input_len": 20, "output_len": 2, "requests": 2}
    recipe = save_recipe(tmp_path, model, scripted_model, benchmark=benchmark)
    done = run_cli("run", recipe, "--output", tmp_path / "results")
    assert done.returncode == 0, done.stderr
    result = json.loads((tmp_path / "results" / "result.json").read_text())
    vocab_size = json.loads((scripted_model / "config.json").read_text())["vocab_size"]
    assert result["benchmark"]["settings"]["vocab_size"] == vocab_size
    busy = {worker["model"] for worker in result["workers"] if worker["prompt_tokens_computed"]}
    assert busy == {result["model"]} == {"scripted"}
