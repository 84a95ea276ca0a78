"""A result has each process's settings, and none of its secrets."""

import json
import shlex

import pytest

from pdmesh.bench.launch_record import LaunchRecord
from pdmesh.bench.masking import MASK
from pdmesh.launch.plan import expand, for_supervisor
from pdmesh.recipes.load import RecipeOptions, load_single


@pytest.fixture
def record(tmp_path):
    def record(decode, environ=None, **sections):
        file = tmp_path / "recipe.yaml"
        file.write_text(json.dumps({"version": 1, "model": "org/m", "decode": decode, **sections}))
        recipe = load_single(str(file), RecipeOptions(), environ or {})
        return LaunchRecord(for_supervisor(expand(recipe)))

    return record


@pytest.mark.parametrize(
    ("name", "value", "recorded"),
    [
        ("HF_TOKEN", "abc", MASK),
        ("DB_PASS", "1234", MASK),
        ("API_TOKENS", "a,b", MASK),
        ("OTEL_EXPORTER_OTLP_HEADERS", "authorization=Bearer x", MASK),
        ("HTTPS_PROXY", "http://me:p@ss@proxy:3128/", f"http://{MASK}@proxy:3128/"),
        ("DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK", "1024", "1024"),
        ("TOKENIZERS_PARALLELISM", "false", "false"),
        ("UCX_TLS", "rc", "rc"),
    ],
)
def test_a_secret_variable_is_masked_and_another_is_kept(record, name, value, recorded):
    settings = record({}, environment={name: value}).as_json()
    assert [each["environment"] for each in settings.values()] == [{name: recorded}] * 3


@pytest.mark.parametrize(
    ("given", "recorded"),
    [
        ("--hf-token abc --seed 1", f"--hf-token {MASK} --seed 1"),
        ("--api-key=abc --enforce-eager", f"--api-key={MASK} --enforce-eager"),
        ("--api-key abc def --seed 1", f"--api-key {MASK} {MASK} --seed 1"),
        ("""--x '{"a": {"secret": "abc"}}'""", f"""--x '{{"a": {{"secret": "{MASK}"}}}}'"""),
        ("--x.access_key abc", f"--x.access_key {MASK}"),
        ("--long-prefill-token-threshold 512", "--long-prefill-token-threshold 512"),
    ],
)
def test_a_secret_in_engine_args_is_masked(record, given, recorded):
    decode = record({"engine": "vllm", "engine_args": given}).as_json()["decode-0"]
    assert shlex.split(decode["engine_args"]) == shlex.split(recorded)


def test_a_secret_is_also_masked_under_an_innocent_name_and_in_a_log(record, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_hunter2")
    sections = {"environment": {"LOGIN": "${HF_TOKEN}"}, "gateway": {"api_key": "first1,second2"}}
    found = record({}, {"HF_TOKEN": "hf_hunter2"}, **sections)
    assert found.as_json()["decode-0"]["environment"] == {"LOGIN": MASK}
    assert found.mask.text("bad key second2 or hf_hunter2") == f"bad key {MASK} or {MASK}"


def test_a_branch_on_the_hub_is_recorded_as_its_commit(record, tmp_path, monkeypatch):
    commit = "ab" * 20
    repository = tmp_path / "models--org--m"
    for name, text in {"refs/main": commit, f"snapshots/{commit}/config.json": "{}"}.items():
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(text)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    settings = record({}).as_json()
    assert settings["gateway"]["model_revision"] == settings["decode-0"]["model_revision"] == commit
