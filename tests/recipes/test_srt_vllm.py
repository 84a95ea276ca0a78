"""srt-slurm's vLLM recipes load as they are, with workers that run vLLM."""

import json
import shlex

import pytest

from pdmesh.launch import kubernetes, slurm
from pdmesh.recipes.load import RecipeOptions, load
from pdmesh.recipes.tree import parse
from tests.support.shared import shared_data


def recipe_with(options=None, roles=("prefill", "decode"), **backend):
    config = {role: dict(options or {}) for role in roles}
    return {
        "model": {"path": "hf:org/model"},
        "backend": {"type": "vllm", "vllm_config": config, **backend},
    }


def settings_of(loaded):
    return [group.settings for group in loaded.recipes[""].groups]


def given(settings):
    return settings.model_dump(exclude_unset=True, exclude={"model", "engine"})


def statuses(loaded, name):
    return {report.status for report in loaded.findings.keys if report.key.endswith(name)}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"block-size": 64, "max_model_len": 900}, {"page_size": 64, "context_length": 900}),
        ({"gpu-memory-utilization": 0.5}, {"mem_fraction_static": 0.5}),
        ({"no-enable-prefix-caching": True}, {"prefix_cache": False}),
        ({"enable_prefix_caching": False}, {"prefix_cache": False}),
        ({"enable-prefix-caching": True}, {"prefix_cache": True}),
        (
            {"dtype": "half", "kv-cache-dtype": "fp8"},
            {"dtype": "float16", "kv_cache_dtype": "fp8_e4m3"},
        ),
        ({"served-model-name": ["org/name"]}, {"served_model_name": "org/name"}),
        (
            {"enable-expert-parallel": True, "tensor-parallel-size": 2, "data-parallel-size": 3},
            {"tensor_parallel_size": 2, "data_parallel_size": 3, "expert_parallel_size": 6},
        ),
        ({"block": 64, "gpu-mem": 0.5}, {"page_size": 64, "mem_fraction_static": 0.5}),
        ({"no-enable-prefix": True, "api-server": 4}, {"prefix_cache": False}),
        (
            {"enable-expert": True, "tensor-parallel": 2},
            {"tensor_parallel_size": 2, "expert_parallel_size": 2},
        ),
        ({"device-memory-utilization": 0.5}, {"mem_fraction_static": 0.5}),
        ({"trust-remote": True, "device": "cuda"}, {"engine_args": "--trust-remote"}),
        ({"max-model-len": "32k"}, {"engine_args": "--max-model-len 32k"}),
        ({"kv-cache-dtype": "fp8_e5m2"}, {"engine_args": "--kv-cache-dtype fp8_e5m2"}),
        (
            {"trust_remote_code": True, "no-numa-bind": True, "disable-log-stats": False},
            {"engine_args": "--trust-remote-code --no-numa-bind"},
        ),
        ({"disable-log-requests": True, "api-server-count": 4, "is-prefill-worker": True}, {}),
        ({"pipeline-parallel-size": 1, "data-parallel-rpc-port": 1234, "headless": True}, {}),
    ],
)
def test_an_option_becomes_a_setting_or_a_flag_or_is_left_out(read, options, expected):
    loaded = read(recipe_with(options))
    assert not loaded.findings.found
    assert [each.engine for each in settings_of(loaded)] == ["vllm", "vllm"]
    assert [given(each) for each in settings_of(loaded)] == [expected, expected]
    assert all(statuses(loaded, name) for name in options)


def test_switches_that_only_decode_has_as_settings_stay_flags_on_prefill(read):
    options = {"enforce-eager": True, "no-async-scheduling": True}
    prefill, decode = settings_of(read(recipe_with(options)))
    assert given(prefill) == {"engine_args": "--enforce-eager --no-async-scheduling"}
    assert given(decode) == {"cuda_graphs": False, "overlap_scheduling": False}


@pytest.mark.parametrize("spell", [json.dumps, dict])
def test_json_options_keep_their_keys_and_types_as_text_or_as_a_mapping(read, spell):
    value = {"rope_scaling": {"factor": 4.0, "rope-type": "yarn"}, "id": "7", "window": None}
    options = {"hf-overrides": spell(value), "speculative-config": spell(value)}
    loaded = read(recipe_with(options))
    decode = settings_of(loaded)[1]
    flag, text = shlex.split(decode.engine_args)
    assert (flag, json.loads(text)) == ("--speculative-config", value)
    assert decode.model_overrides == loaded.recipes[""].gateway.model_overrides == value


@pytest.mark.parametrize(
    ("connector", "options", "transport"),
    [
        ("nixl", {}, "nixl"),
        (None, {}, "auto"),
        ("none", {}, "auto"),
        ('{"kv_connector": "MooncakeConnector"}', {}, "mooncake"),
        ("nixl", {"connector": "mooncake"}, "mooncake"),
        ("lmcache", {"kv-transfer-config": '{"kv_connector": "NixlConnector"}'}, "nixl"),
        (None, {"kv_transfer_config": {"kv_connector": "NixlConnector"}}, "nixl"),
    ],
)
def test_a_connector_only_chooses_the_transport(read, connector, options, transport):
    loaded = read(recipe_with(options, connector=connector))
    assert not loaded.findings.found
    assert {(s.transport, s.engine_args) for s in settings_of(loaded)} == {(transport, None)}


def test_aggregated_workers_need_no_connector(read):
    loaded = read(recipe_with(roles=["aggregated"], connector="nixl"))
    assert [given(each) for each in settings_of(loaded)] == [{}]
    assert statuses(loaded, "connector") == {"irrelevant"}


@pytest.mark.parametrize(
    ("options", "severity", "rule"),
    [
        ({"api-key": "k"}, "warning", "unsupported-key"),
        ({"chat-template-content-format": "string"}, "warning", "unsupported-key"),
        ({"rope-scaling": "{}"}, "warning", "unsupported-key"),
        ({"served-model-name": ["a", "b"]}, "warning", "unsupported-key"),
        ({"connector": "lmcache"}, "warning", "unsupported-key"),
        ({"max-num": 8}, "warning", "unsupported-key"),
        ({"api-k": "k"}, "warning", "unsupported-key"),
        ({"pipeline-parallel-size": 2}, "error", "missing-feature"),
        ({"pipeline": 2}, "error", "missing-feature"),
        ({"decode-context-parallel-size": 2}, "error", "missing-feature"),
        ({"block-size": "big"}, "error", "bad-value"),
    ],
)
def test_what_the_mesh_lacks_is_reported_at_its_line_and_not_passed_on(
    read, options, severity, rule
):
    loaded = read(recipe_with(options, roles=["aggregated"]))
    (finding,) = loaded.findings.found
    assert (finding.severity, finding.rule, finding.line) == (severity, rule, 7)
    assert not any(recipe.groups[0].settings.engine_args for recipe in loaded.recipes.values())


def test_each_role_keeps_the_variables_that_vllm_still_reads(read):
    prefill = {"VLLM_NIXL_ABORT_REQUEST_TIMEOUT": 90, "DYN_LOG": "info", "FLASHINFER_X": "1"}
    decode = {"VLLM_NIXL_SIDE_CHANNEL_PORT": 5600, "VLLM_USE_DEEP_GEMM": "1"}
    recipe = read(recipe_with(prefill_environment=prefill, decode_environment=decode)).recipes[""]
    assert [group.environment for group in recipe.groups] == [
        {"FLASHINFER_X": "1"},
        {"VLLM_USE_DEEP_GEMM": "1"},
    ]
    assert recipe.groups[0].settings.hold_timeout_s == 90


def test_set_changes_or_removes_one_passed_flag(read):
    recipe = recipe_with({"numa-bind": True, "seed": 1}, roles=["aggregated"])
    loaded = read(recipe, "decode.engine_args.numa-bind=", "decode.engine_args.seed=2")
    assert settings_of(loaded)[0].engine_args == "--seed 2"


# Each public recipe, with the rule that it breaks and the overrides that mend it.
PUBLIC = {
    "agg-round-robin.yaml": ({"precision"}, ["model=Qwen/Qwen3-32B-FP8"]),
    "disagg-kv-router.yaml": ({"precision"}, ["model=Qwen/Qwen3-32B-FP8"]),
    "qwen3-0.6b-single-gpu.yaml": (set(), []),
    "agg-tp1.yaml": ({"context"}, ["decode.context_length=2048"]),
    "disagg-gb200-2p1d-dep8-dep8-c4096-offload.yaml": (
        {"parallel-sizes"},
        ["resources.gpus_per_node=8"],
    ),
}


def test_the_public_recipes_get_their_verdicts_and_render_with_no_key_dropped():
    files = list(shared_data("recipes-vllm").rglob("*.yaml"))
    assert {file.name for file in files} == PUBLIC.keys()
    for file in files:
        broken_rules, overrides = PUBLIC[file.name]
        findings = load(str(file), RecipeOptions(), {}).findings
        assert {finding.rule for finding in findings.found} == broken_rules, file
        lines = {node.line for _, node in parse(file.read_bytes()).leaves()}
        assert {report.line for report in findings.keys} == lines, file

        mended = load(str(file), RecipeOptions(overrides=overrides), {})
        assert not mended.findings.found, file
        for target in (slurm, kubernetes):
            text = target.render(mended.recipes[""])
            assert "--engine=vllm" in text
            assert "log-requests" not in text
