"""The release's recipes and results open in the current commands, whose JSON lacks nothing."""

import json

import pytest

from tests.compat.differences import lost_entries, lost_fields
from tests.compat.versions import CURRENT, RELEASED, Probe

RELEASED_RECIPES = RELEASED.source / "recipes"
SUMS = [{"question": f"What is {n} + {n}?", "answer": f"#### {2 * n}"} for n in range(11)]


def json_output(version, *arguments):
    process = version.run_cli(*arguments, "--json")
    assert process.returncode == 0, process.stdout + process.stderr
    return json.loads(process.stdout)


def recipe_keys(version):
    """By path, the default of every key in a version's schema of recipes."""
    schema = json.loads((version.source / "docs" / "recipe.schema.json").read_text())

    def walk(node, path):
        if "$ref" in node:
            yield from walk(schema["$defs"][node["$ref"].rpartition("/")[2]], path)
        for alternative in node.get("anyOf", []) + node.get("oneOf", []):
            yield from walk(alternative, path)
        if "items" in node:
            yield from walk(node["items"], path)
        for key, child in node.get("properties", {}).items():
            yield f"{path}.{key}", child.get("default")
            yield from walk(child, f"{path}.{key}")

    return dict(walk(schema, "recipe"))


def run_recipe(version, model, folder):
    """Runs a released recipe with a small benchmark and evaluation, and returns its results."""
    data = folder / "sums.jsonl"
    data.write_text("\n".join(map(json.dumps, SUMS)))
    overrides = [
        f"workers.attention_backend={version.attention_backend}",
        f"evaluation.data={data}",
        "evaluation.max_tokens=8",
        "benchmark.input_len=32",
        "benchmark.output_len=4",
        "benchmark.concurrency=2",
    ]
    recipe = RELEASED_RECIPES / "smollm2-135m/bf16/disaggregated/converted-gsm8k.yaml"
    options = ["--model", model, "--output", folder / "results"]
    options += [f"--set={override}" for override in overrides]
    probe = Probe(folder)
    process = version.run_cli("run", recipe, *options, env=probe.env)
    assert process.returncode == 0, process.stdout + process.stderr
    probe.assert_whole_mesh_runs(version)
    return folder / "results"


@pytest.fixture(scope="module")
def released_results(model, tmp_path_factory):
    return run_recipe(RELEASED, model, tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def current_results(model, tmp_path_factory):
    return run_recipe(CURRENT, model, tmp_path_factory.mktemp("current"))


def test_released_recipes_validate_with_the_same_variants():
    released = json_output(RELEASED, "validate", RELEASED_RECIPES)
    current = json_output(CURRENT, "validate", RELEASED_RECIPES)
    assert len(current["files"]) == len(list(RELEASED_RECIPES.rglob("*.yaml"))) > 0
    assert current["version"] == released["version"]
    for released_file, current_file in zip(released["files"], current["files"], strict=True):
        assert current_file["is_valid"], current_file
        assert current_file["variants"] == released_file["variants"]
    assert lost_fields(released, current) == []


def test_recipes_keep_their_released_keys_and_defaults():
    released = recipe_keys(RELEASED)
    assert {"recipe.decode.page_size", "recipe.resources.nodes"} <= released.keys()
    assert lost_entries(released, recipe_keys(CURRENT)) == []


def test_a_released_result_opens_in_compare(released_results, current_results, tmp_path):
    report = tmp_path / "report.html"
    process = CURRENT.run_cli("compare", released_results, current_results, "--html", report)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "0 of 6 replies differ" in process.stdout
    assert str(released_results) in report.read_text()


def test_a_result_keeps_its_released_version_and_fields(released_results, current_results):
    released = json.loads((released_results / "result.json").read_text())
    current = json.loads((current_results / "result.json").read_text())
    assert {"benchmark", "evaluation", "settings", "workers"} <= released.keys()
    assert current["version"] == released["version"]
    assert lost_fields(released, current) == []


def test_bench_serve_keeps_its_released_json_fields(current_mesh):
    arguments = ["bench", "serve", "--url", current_mesh.url, "--vocab-size=300", "--requests=2"]
    arguments += ["--input-len=16", "--output-len=4"]
    released = json_output(RELEASED, *arguments)
    current = json_output(CURRENT, *arguments)
    assert current["version"] == released["version"]
    assert lost_fields(released, current) == []
