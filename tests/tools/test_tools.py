"""guidellm and lm-eval, unchanged, against the default model. `make test-tools` installs them."""

import json
import subprocess
from pathlib import Path

import pytest

from pdmesh.config.settings import DEFAULT_MODEL
from tests.support.processes import Up

BIN = Path(__file__).parents[2] / ".tools" / "python" / "bin"
pytestmark = pytest.mark.timeout(600)

CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "England": "London"}


@pytest.fixture(scope="module")
def mesh():
    with Up(DEFAULT_MODEL) as mesh:
        yield mesh


def run(program, *arguments, cwd):
    result = subprocess.run([BIN / program, *arguments], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


def test_guidellm_completes_a_benchmark_without_errors(mesh, tmp_path):
    run(
        *("guidellm", "run", "--backend", f"kind=openai_http,target={mesh.url}"),
        *("--profile", "kind=concurrent,streams=2", "--constraint", "kind=max_requests,count=6"),
        *("--data", "kind=synthetic_text,prompt_tokens=64,output_tokens=16"),
        *("--tokenizer", f"kind=hf_auto,model={DEFAULT_MODEL}"),
        cwd=tmp_path,
    )
    (benchmark,) = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert [request["output_tokens"] for request in requests["successful"]] == [16] * 6
    assert requests["errored"] == []


def evaluate(folder, name, model, arguments):
    """Runs lm-eval, and returns the model's response to each item, by task."""
    run(
        *("lm_eval", "--model", model, "--model_args", arguments, "--include_path", folder),
        *(
            "--tasks",
            "choose,say",
            "--batch_size=3",
            "--log_samples",
            "--output_path",
            folder / name,
        ),
        *(["--device=cpu"] if model == "hf" else []),
        cwd=folder,
    )
    responses = {}
    for task in ("choose", "say"):
        samples = next((folder / name).rglob(f"samples_{task}_*"))
        lines = samples.read_text().splitlines()
        responses[task] = [json.loads(line)["filtered_resps"] for line in lines]
    return responses


def test_lm_eval_gets_the_same_results_from_the_mesh_as_from_transformers(mesh, tmp_path):
    items = [{"country": country, "capital": capital} for country, capital in CAPITALS.items()]
    (tmp_path / "items.jsonl").write_text("\n".join(map(json.dumps, items)))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "items.jsonl")}},
        "test_split": "test",
        "doc_to_text": "The capital of {{country}} is",
        "doc_to_target": "capital",
    }
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": list(CAPITALS.values())},
        "say": {
            "output_type": "generate_until",
            "generation_kwargs": {"until": ["."], "max_gen_toks": 8, "do_sample": False},
        },
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps(common | task | {"task": name}))
    served = (
        f"model={DEFAULT_MODEL},base_url={mesh.url}/v1/completions,tokenizer_backend=huggingface"
    )
    found = evaluate(tmp_path, "served", "local-completions", served)
    expected = evaluate(tmp_path, "local", "hf", f"pretrained={DEFAULT_MODEL},dtype=float32")
    assert found["say"] == expected["say"]
    for ours, theirs in zip(found["choose"], expected["choose"], strict=True):
        assert [float(x) for x, _ in ours] == pytest.approx([float(x) for x, _ in theirs], abs=1e-3)
        assert [is_greedy for _, is_greedy in ours] == [is_greedy for _, is_greedy in theirs]
