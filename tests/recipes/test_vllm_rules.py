"""A vLLM worker's settings are honoured, refused with a remedy, or reported as without effect."""

import json
import shlex

import jsonschema
import pytest
import yaml

from pdmesh.config import vllm
from pdmesh.config.settings import ROLES, DecodeSettings
from pdmesh.config.sources import from_flags, to_flags
from pdmesh.recipes import schema
from tests.recipes.test_no_effect import by_hand, named, under_up

BASE = "version: 1\nmodel: m\nprefill: {count: 1}\ndecode: {engine: vllm}\n"
# Each case has a decode worker's settings, the rule that they break, and a part of the finding.
REFUSED = [
    (["weight_dtype=int8"], "engine-setting", "--quantization"),
    (["weight_dtype=int4"], "engine-setting", "--quantization"),
    (["activation_dtype=int8"], "engine-setting", "--quantization"),
    (["kv_staging=never"], "engine-setting", "always stages"),
    (["speculative_algorithm=nextn"], "engine-setting", "use ngram"),
    (["engine_args=--revision v2"], "engine-args", "set model_revision"),
    (["transport=fake"], "engine-setting", "transport fake"),
    (["dp_size=2", "enable_dp_attention=true"], "engine-setting", "expert_parallel_size"),
    (["tp_size=4", "ep_size=2"], "parallel-sizes", "make it 4"),
    (["tp_size=2", "dp_size=2", "ep_size=3"], "parallel-sizes", "make it 4"),
    (["tp_size=4", "ranks_per_node=2"], "parallel-sizes", "remove ranks_per_node"),
    (["engine_args=-pp 2"], "missing-feature", "pipeline parallelism"),
    (["engine_args=--decode_context_parallel_size=2"], "missing-feature", "context parallelism"),
    (["engine_args=--kv-transfer-config.kv_role kv_both"], "engine-args", "transport setting"),
    (["engine_args=--nnodes 2"], "engine-args", "one node"),
    (["engine_args=--distributed-executor-backend ray"], "engine-args", "one node"),
    (["engine_args=--config more.yaml"], "engine-args", "that file's flags"),
    (["engine_args=--device-ids 2"], "engine-args", "set device"),
    (["engine_args=-tp 2"], "engine-args", "set tensor_parallel_size"),
    (["engine_args=--tensor-parallel 2"], "engine-args", "set tensor_parallel_size"),
    (["engine_args=--hf-overrides {}"], "engine-args", "set json_model_override_args"),
    (["engine_args=--block-size 32", "page_size=16"], "engine-args", "page_size sets"),
    (["engine_args=--no-enable-prefix-caching", "prefix_cache=1"], "engine-args", "prefix_cache"),
    (["engine_args=--no-enable-prefix", "prefix_cache=1"], "engine-args", "prefix_cache"),
    (["engine_args=--enforce-eager", "cuda_graphs=false"], "engine-args", "cuda_graphs sets"),
    (["engine_args=-sc {}", "speculative_algorithm=ngram"], "engine-args", "speculative_algorithm"),
    (["engine_args=--kv-cache-memory-bytes 1G", "max_total_tokens=64"], "engine-args", "max_total"),
]
ACCEPTED = [
    ["tp_size=2", "dp_size=2", "ep_size=4"],
    ["tp_size=2", "ranks_per_node=2"],
    ["kv_staging=always"],
    ["speculative_algorithm=ngram", "overlap_scheduling=true"],
    ["engine_args=--block-size 32 --max-model-len -1 --enforce-eager -ep --model-impl vllm -O3"],
    ["engine_args=-pp 1 --nnodes=1 --distributed-executor-backend mp"],
]


@pytest.fixture(params=["a recipe", "a lone worker"])
def check_decode(request, read):
    def in_recipe(settings):
        return read(BASE, "prefill=", *(f"decode.{each}" for each in settings)).findings.found

    def alone(settings):
        pairs = (each.partition("=") for each in settings)
        flags = [f"--{name.replace('_', '-')}={value}" for name, _, value in pairs]
        return by_hand("decode", "--engine=vllm", *flags)

    return in_recipe if request.param == "a recipe" else alone


@pytest.mark.parametrize(("settings", "rule", "text"), REFUSED)
def test_what_vllm_cannot_honour_is_one_error_with_a_remedy(check_decode, settings, rule, text):
    (finding,) = check_decode(settings)
    assert (finding.severity, finding.rule) == ("error", rule)
    assert text in finding.describe("")


@pytest.mark.parametrize("settings", ACCEPTED)
def test_what_vllm_can_honour_gets_no_finding(check_decode, settings):
    assert not check_decode(settings)


def test_a_vllm_worker_must_fit_the_gpus_of_one_node(read):
    sizes = "resources.gpus_per_node=4", "decode.tp_size=2"
    (error,) = read(BASE, *sizes, "decode.dp_size=3").findings.found
    assert "6 ranks must share one node" in error.message
    assert not read(BASE, *sizes, "decode.dp_size=2").findings.found


def test_the_peer_of_a_vllm_worker_must_allow_staging(read):
    (error,) = read(BASE, "prefill.kv_staging=never").findings.found
    assert (error.severity, error.rule) == ("error", "staging-one-side")
    assert not read(BASE, "prefill.kv_staging=always").findings.found


def test_a_setting_that_only_decode_uses_clashes_with_no_flag_on_prefill():
    both = "workers.engine=vllm", "workers.speculative_algorithm=ngram"
    assert not under_up(*both, "prefill.engine_args=-sc {}")


def test_the_built_in_engines_state_rules_leave_vllm_alone(read):
    found = read(BASE, "decode.mamba_track_interval=7", "decode.max_mamba_cache_size=1")
    assert named(found.findings.found) == [
        "decode.mamba_track_interval",
        "decode.max_mamba_cache_size",
    ]


@pytest.mark.parametrize(
    ("assignment", "engine", "other"),
    [("kv_layout=hnd", "vllm", "pdmesh"), ("engine_args=--enforce-eager", "pdmesh", "vllm")],
)
def test_another_engines_setting_warns_unless_some_worker_uses_it(assignment, engine, other):
    name, _, value = assignment.partition("=")
    mixed = f"decode.engine={engine}", f"prefill.engine={other}"
    assert named(under_up(*mixed, f"decode.{assignment}")) == [f"decode.{name}"]
    assert not under_up(*mixed, f"workers.{assignment}")
    assert named(under_up(f"workers.engine={engine}", f"workers.{assignment}")) == [
        f"workers.{name}"
    ]
    flag = f"--{name.replace('_', '-')}"
    assert named(by_hand("decode", f"--engine={engine}", flag, value)) == [flag]
    assert not by_hand("decode", f"--engine={engine}", **{f"PDMESH_{name.upper()}": value})


def test_profiling_a_role_that_runs_only_vllm_warns(read):
    def steps(role):
        return f"profiling.{role}.start_step=1", f"profiling.{role}.stop_step=2"

    assert named(read(BASE, *steps("decode")).findings.found) == ["profiling.decode"]
    assert not read(BASE, *steps("prefill")).findings.found


def test_the_tables_of_vllms_flags_name_real_settings():
    names = {*vllm.FLAGS, *vllm.DERIVED_FLAGS, *vllm.UNUSED, *vllm.READ_BY_THE_MESH}
    assert names <= DecodeSettings.model_fields.keys()


MAPPING = """
    enforce-eager: true
    enable_chunked_prefill: false
    seed: 1
    cudagraph-capture-sizes: [1, 2]
    kernel-config.moe_backend: triton
    additional-config: {tp-size: 2, label: "2", on: true, ratio: 0.5, unset: null}
"""
WORDS = [
    *("--enforce-eager", "--no-enable-chunked-prefill", "--seed", "1"),
    *("--cudagraph-capture-sizes", "1", "2", "--kernel-config.moe_backend", "triton"),
    "--additional-config",
    '{"tp-size": 2, "label": "2", "on": true, "ratio": 0.5, "unset": null}',
]


@pytest.mark.parametrize("written", [MAPPING, json.dumps(WORDS), json.dumps(shlex.join(WORDS))])
def test_engine_args_as_a_mapping_a_list_or_a_line_reach_the_worker_alike(read, written):
    text = f"version: 1\ndecode:\n  engine: vllm\n  engine_args: {written}"
    jsonschema.validate(yaml.safe_load(text), json.loads(schema.render()))
    (group,) = read(text).recipes[""].groups
    in_worker = from_flags(ROLES["decode"], "decode", to_flags(group.settings), {})
    assert shlex.split(in_worker.engine_args) == WORDS


@pytest.mark.parametrize("written", ["enforce-eager", "--quantization 'fp8", "{broken"])
def test_engine_args_that_are_no_flags_are_a_bad_value(read, written):
    (error,) = read(BASE, f"decode.engine_args={written}").findings.found
    assert (error.rule, error.message.split()[0]) == ("bad-value", "decode.engine_args")
