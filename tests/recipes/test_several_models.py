"""Recipes whose groups serve different models, and those that only seem to."""

import shlex

import pytest
import yaml

from pdmesh.config.settings import GatewaySettings
from pdmesh.config.sources import from_flags
from pdmesh.errors import StartupError
from pdmesh.launch import kubernetes, slurm
from pdmesh.launch.plan import UpOptions, default_recipe, expand, with_profiling

TWO = """\
version: 1
model: org/a
model_revision: v1
gateway: {reasoning_parser: auto}
prefill: {count: 2}
decode: {count: 3, tool_call_parser: mistral}
aggregated:
  {name: b, model: org/b, sampling_defaults: openai, json_model_override_args: '{"x": 1}'}
"""


def plan_of(loaded):
    assert not loaded.findings.found
    return expand(loaded.recipes[""])


def by_model(gateway, *settings):
    return {
        each.model_name: tuple(getattr(each, name) for name in settings)
        for each in gateway.for_each_model()
    }


def test_each_model_has_its_own_settings_workers_and_expected_counts(read):
    plan = plan_of(read(TWO))
    assert by_model(plan.gateway, "model_revision", "model_overrides") == {
        "org/a": ("v1", {}),
        "org/b": (None, {"x": 1}),
    }
    assert by_model(plan.gateway, "tool_call_parser", "sampling_defaults", "reasoning_parser") == {
        "org/a": ("mistral", "model", "auto"),
        "org/b": ("auto", "openai", "auto"),
    }
    counts = by_model(plan.gateway, "expect_prefill", "expect_decode")
    assert counts == {"org/a": (2, 3), "org/b": (0, 1)}
    workers = [
        (each.model_name, each.model_revision, each.model_overrides) for each in plan.workers
    ]
    assert workers == 5 * [("org/a", "v1", {})] + [("org/b", None, {"x": 1})]


@pytest.mark.parametrize(
    ("keys", "models"),
    [
        ("decode: [{model: a}, {}]", {"a": "a"}),
        ("model: a\ndecode: [{served_model_name: x}, {}]", {"x": "a"}),
        ("model: a\ngateway: {model: tokenizer}\ndecode: {}", {"tokenizer": "tokenizer"}),
        ("decode: [{model: a}, {model: b}]", {"a": "a", "b": "b"}),
        ("workers: {model: a}\ndecode: [{}, {model: b}]", {"a": "a", "b": "b"}),
        ("model: a\ndecode: [{model: b, served_model_name: x}, {}]", {"x": "b", "a": "a"}),
        (
            "model: a\ndecode: [{served_model_name: x}, {served_model_name: y}]",
            {"x": "a", "y": "a"},
        ),
        (
            "aggregated: {model: b}\nprefill: {served_model_name: x, model: a}\n"
            "decode: {served_model_name: x}",
            {"b": "b", "x": "a"},
        ),
    ],
)
def test_only_groups_that_disagree_make_several_models_in_the_files_order(read, keys, models):
    plan = plan_of(read(f"version: 1\n{keys}"))
    served = [(each.model_name, each.model) for each in plan.gateway.for_each_model()]
    assert served == list(models.items())
    assert {worker.model_name for worker in plan.workers} == set(models)


@pytest.mark.parametrize(
    ("overrides", "rule", "cause"),
    [
        ("prefill.model=org/c", "different-models", "org/c has prefill workers, and no decode"),
        ("prefill.model=org/b", "bad-value", "org/b has aggregated workers beside others"),
        ("prefill.tool_call_parser=hermes", "different-models", "values of tool_call_parser"),
        ("prefill.model_revision=v2", "different-models", "model_revision is v2 on prefill"),
        ("prefill.model=org/c decode.model=org/c model_revision=", "different-models", "no group"),
        ("gateway.served_model_name=x", "different-models", "can't hold for all"),
        (
            "model= decode.served_model_name=x b.served_model_name=y prefill=",
            "different-models",
            "names none",
        ),
        ("gateway.local_prefill=never", "bad-value", "org/b can't be served"),
        ("b.sampling_defaults=mine", "bad-value", "sampling_defaults is 'mine'"),
        ("benchmark.model=org/c", "bad-value", "the recipe serves org/a, org/b"),
        ("benchmark.model=org/b evaluation.task=gpqa", "bad-value", "the evaluation for org/a"),
        ("benchmark.model=org/b b.context_length=9", "context", "of b's context_length"),
        ("gateway.models=x,y", "unknown-key", "give each group its own model"),
    ],
)
def test_a_mistake_in_one_model_is_named(read, overrides, rule, cause):
    (finding,) = read(TWO, *overrides.split()).findings.found
    assert (finding.severity, finding.rule) == ("error", rule)
    assert cause in finding.describe("")


@pytest.mark.parametrize(
    "overrides",
    [
        "prefill.transport=nixl decode.transport=nixl b.transport=mooncake",
        "b.transport=fake",
        "benchmark.input_len=100 b.context_length=9",
        "decode.local_prefill=never b.target_gap_ms=50",
    ],
)
def test_a_rule_holds_within_a_model_and_not_across_models(read, overrides):
    assert len(plan_of(read(TWO, *overrides.split())).workers) == 6


def test_the_command_line_wins_over_a_groups_option_and_reaches_one_group(read):
    plan = plan_of(read(TWO, "tool_call_parser=granite", "b.model=org/c", "decode.count=1"))
    assert by_model(plan.gateway, "tool_call_parser", "expect_decode") == {
        "org/a": ("granite", 1),
        "org/c": ("granite", 1),
    }


def test_replacing_every_model_at_once_is_warned_of(read):
    two = "version: 1\ndecode: [{model: a}, {model: b}]"
    (finding,) = read(two, model="c").findings.found
    assert (finding.severity, "replaces all 2" in finding.message) == ("warning", True)


def test_only_the_measured_models_workers_are_profiled(read):
    steps = ["profiling.aggregated.start_step=1", "profiling.aggregated.stop_step=2"]
    recipe = read(TWO, "benchmark.model=org/b", *steps).recipes[""]
    workers = expand(with_profiling(recipe, None)).workers
    assert [worker.worker_id for worker in workers if worker.is_profiled] == ["b-0"]


def test_rendered_gateways_serve_both_models(read):
    recipe = read(TWO).recipes[""]
    (line,) = [
        each for each in slurm.render(recipe).splitlines() if each.startswith("keep gateway")
    ]
    in_slurm = [word for word in shlex.split(line) if word.startswith("--")]
    manifests = {
        (each["kind"], each["metadata"]["name"]): each["spec"]
        for each in yaml.safe_load_all(kubernetes.render(recipe))
    }
    pod = manifests["Deployment", "recipe-gateway"]["template"]["spec"]
    for flags in (in_slurm, pod["containers"][0]["args"]):
        gateway = from_flags(GatewaySettings, "gateway", flags, {})
        assert by_model(gateway, "tool_call_parser") == {"org/a": ("mistral",), "org/b": ("auto",)}
    pod = manifests["Deployment", "recipe-b"]["template"]["spec"]
    assert "--served-model-name=org/b" in pod["containers"][0]["args"]


def test_up_refuses_a_list_of_models_for_which_it_would_start_no_workers(read):
    with pytest.raises(StartupError, match="give `up` a recipe"):
        default_recipe(UpOptions(overrides=["models=a,b"]), {})
    (finding,) = read(TWO, environ={"PDMESH_MODELS": "a,b"}).findings.found
    assert "PDMESH_MODELS" in finding.message
