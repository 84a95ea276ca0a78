"""`pdmesh validate` checks a recipe against its model's config, where that is on this host."""

import importlib.util
import json
import shutil

import pytest
import yaml
from typer import Exit

from pdmesh.cli.validate import validate
from pdmesh.errors import StartupError
from tests.support import architectures
from tests.support.loaded import fetch


@pytest.fixture
def findings(tmp_path, capfd):
    """Returns a function from a recipe's keys to its findings, each as severity and text."""

    def of_recipe(model, **keys):
        recipe = {"version": 1, "model": str(model), "prefill": {}, "decode": {}} | keys
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        try:
            validate([tmp_path / "recipe.yaml"], as_json=True)
            failed = False
        except Exit:
            failed = True
        (file,) = json.loads(capfd.readouterr().out)["files"]
        assert failed is not file["is_valid"]
        return [(x["severity"], f"{x['message']}; {x['remedy']}") for x in file["findings"]]

    return of_recipe


def only_config(folder, model_type):
    config = architectures.tiny_config(model_type)
    config.architectures = [architectures.CAUSAL_TYPES[model_type]]
    config.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("decode", "reason"),
    [
        ({"tensor_parallel_size": 3}, "split only over 1, 2, 4"),
        ({"context_length": 5000}, "the model's limit is 4096"),
        ({"speculative_algorithm": "nextn"}, "needs a multi-token-prediction head"),
    ],
)
def test_a_setting_that_the_model_cannot_meet_is_an_error(findings, model, decode, reason):
    assert findings(model) == []
    ((severity, text),) = findings(model, decode=decode)
    assert severity == "error"
    assert reason in text


def test_a_model_that_only_vllm_serves_is_an_error_until_the_recipe_asks_for_vllm(
    findings, tmp_path
):
    folder = only_config(tmp_path / "model", "qwen3_next")
    ((severity, text),) = findings(folder)
    assert severity == "error"
    assert "it has linear_attention layers" in text
    assert text.endswith("workers.engine=vllm")
    assert findings(folder, workers={"engine": "vllm"}) == []


def test_a_config_in_the_hubs_cache_is_checked_and_an_absent_one_is_not(
    findings, model, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    decode = {"tensor_parallel_size": 3}
    assert findings("org/name", decode=decode) == []
    assert findings("/no/such/folder", decode=decode) == []
    cached = tmp_path / "models--org--name"
    (cached / "refs").mkdir(parents=True)
    (cached / "refs/main").write_text("a" * 40)
    (cached / "snapshots" / ("a" * 40)).mkdir(parents=True)
    shutil.copy(model / "config.json", cached / "snapshots" / ("a" * 40))
    assert [severity for severity, _ in findings("org/name", decode=decode)] == ["error"]


def test_what_the_transformers_back_end_lacks_is_an_error_without_any_config(findings):
    decode = {"model_impl": "Transformers", "tensor_parallel_size": 2}
    ((severity, text),) = findings("org/absent", decode=decode)
    assert severity == "error"
    assert "has no tensor or expert parallelism" in text


def test_without_transformers_the_error_names_the_extra(tmp_path, monkeypatch):
    (only_config(tmp_path, "gpt2") / "tokenizer.json").touch()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(StartupError, match="GPT2LMHeadModel, needs pdmesh's 'transformers' extra"):
        fetch(tmp_path)
