"""Each rule, with a recipe that breaks it and the nearest that doesn't."""

import json
import subprocess
import sys

import pytest

from tests.support.processes import run_cli

BASE = """\
version: 1
model: m
prefill: {count: 1}
decode: {count: 1}
benchmark: {input_len: 1000, output_len: 100, concurrency: 64}
"""
FAKE = "prefill= decode.transport=fake"
GPUS = "resources.gpus_per_node=4 resources.nodes=2"
STATES = "decode.max_running_requests=250 decode.max_mamba_cache_size"
# Each case has the rule, its severity, the settings that break it, and those that then mend it.
CASES = [
    ("unknown-key", "error", "gateway.prot=1", "gateway.prot="),
    ("unknown-key", "error", "prefill.target_gap_ms=1", "prefill.target_gap_ms="),
    ("different-models", "error", "decode.model=other", "prefill.model=other"),
    (
        "different-models",
        "error",
        "prefill.served_model_name=a decode.served_model_name=b",
        "decode.served_model_name=a",
    ),
    (
        "different-models",
        "error",
        "workers.served_model_name=a gateway.served_model_name=b",
        "gateway.served_model_name=",
    ),
    ("fake-prefill", "error", "workers.transport=fake", "prefill="),
    ("fake-with-cache", "error", f"{FAKE} decode.prefix_cache=true", "decode.prefix_cache="),
    ("fake-decode", "warning", "decode.transport=fake", "prefill="),
    ("staging-transport", "error", f"{FAKE} decode.kv_staging=always", "decode.transport=nixl"),
    (
        "transports",
        "error",
        "prefill.transport=nixl decode.transport=mooncake",
        "prefill.transport=mooncake_tcp",
    ),
    ("parallel-sizes", "error", "decode.tp_size=4 decode.ep_size=3", "decode.ep_size=2"),
    (
        "parallel-sizes",
        "error",
        "decode.dp_size=2 decode.enable_dp_attention=true",
        "decode.tp_size=2",
    ),
    ("parallel-sizes", "error", f"{GPUS} workers.tp_size=4 decode.count=2", "resources.nodes=3"),
    ("parallel-sizes", "error", f"{GPUS} decode.tp_size=6", "decode.tp_size=4"),
    (
        "parallel-sizes",
        "error",
        "decode.tp_size=4 decode.ranks_per_node=3",
        "decode.ranks_per_node=2",
    ),
    ("context", "error", "decode.context_length=1099", "decode.context_length=1100"),
    ("context", "error", "prefill.max_total_tokens=999", "prefill.max_total_tokens=1000"),
    (
        "missing-feature",
        "error",
        "prefill.pipeline_parallel_size=2",
        "prefill.pipeline_parallel_size=1",
    ),
    ("missing-feature", "error", "decode.enable_hisparse=true", "decode.enable_hisparse=false"),
    (
        "bad-value",
        "error",
        "decode.mamba_track_interval=2000 decode.page_size=64",
        "decode.page_size=16",
    ),
    ("bad-value", "error", "prefill= gateway.local_prefill=never", "gateway.local_prefill=auto"),
    (
        "bad-value",
        "error",
        "profiling.type=torch",
        "profiling.decode.start_step=1 profiling.decode.stop_step=2",
    ),
    ("state-pool", "warning", f"{STATES}=749", f"{STATES}=750"),
    ("state-pool", "warning", f"{STATES}=250", "decode.mamba_scheduler_strategy=no_buffer"),
    (
        "track-interval",
        "warning",
        "decode.mamba_track_interval=1088",
        "decode.mamba_track_interval=1104",
    ),
    (
        "max-tokens",
        "warning",
        "evaluation.task=gpqa evaluation.max_tokens=3000 decode.context_length=2000",
        "decode.context_length=4000",
    ),
    (
        "mooncake-variable",
        "warning",
        "workers.transport=nixl environment.MC_GID_INDEX=3",
        "workers.transport=mooncake",
    ),
    ("staging-one-side", "warning", "prefill.kv_staging=always", "decode.kv_staging=always"),
    (
        "staging-one-side",
        "error",
        "prefill.kv_staging=always decode.kv_staging=never",
        "decode.kv_staging=always",
    ),
    (
        "mutable-tag",
        "warning",
        "container=registry:5000/pdmesh",
        "container=registry:5000/pdmesh:0.1.0",
    ),
    ("mutable-tag", "warning", "container=pdmesh:latest", "container=pdmesh:latest@sha256:ab"),
    ("name-concurrency", "warning", "name=tp4-conc128", "name=tp4-acc128-conc64"),
    ("name-concurrency", "warning", "name=conc_1_4-8k1k", "name=conc_1_64-8k1k"),
    ("name-concurrency", "warning", "name=conc2-64k1k", "name=conc2k"),
    ("mutable-tag", "warning", "container=dev", "container=/images/dev"),
    (
        "track-interval",
        "warning",
        "decode.mamba_track_interval=256",
        "benchmark.phase=decode",
    ),
    ("long-timeout", "warning", "decode.watchdog_timeout=1000000", "decode.watchdog_timeout=600"),
]


@pytest.mark.parametrize(("rule", "severity", "broken", "mended"), CASES)
def test_a_rule_reports_a_broken_recipe_and_not_the_mended_one(
    read, rule, severity, broken, mended
):
    found = read(BASE, *broken.split()).findings.found
    assert {(finding.rule, finding.severity) for finding in found} == {(rule, severity)}
    assert not read(BASE, *broken.split(), *mended.split()).findings.found


def test_validate_exits_by_errors_alone_and_loads_no_torch(tmp_path):
    (tmp_path / "warned.yaml").write_text(BASE + "container: pdmesh:dev\n")
    command = [sys.executable, "-X", "importtime", "-m", "pdmesh", "validate", tmp_path]
    warned = subprocess.run(command, capture_output=True, text=True, check=True)
    assert f"{tmp_path}/warned.yaml:6: warning: the container pdmesh:dev can" in warned.stdout
    assert " torch\n" not in warned.stderr
    (tmp_path / "wrong.yml").write_text(BASE + "workers:\n  context_length: 1050\n")
    result = run_cli("validate", tmp_path, tmp_path / "missing.yaml", "--json")
    files = json.loads(result.stdout)["files"]
    assert (result.returncode, [file["is_valid"] for file in files]) == (1, [True, False, False])
    finding = files[1]["findings"][0]
    assert (finding["rule"], finding["line"], finding["other_lines"]) == ("context", 7, [])


@pytest.mark.parametrize(
    ("arguments", "rule"),
    [
        (["up", "--set=decode.model=other"], "different-models"),
        (["decode", "--transport=fake", "--prefix-cache=true"], "fake-with-cache"),
        (["up", "RECIPE", "--set=decode.context_length=64"], "context"),
        (["run", "RECIPE", "--set=decode.context_length=64"], "context"),
        (["render", "slurm", "RECIPE", "--set=decode.context_length=64"], "context"),
    ],
)
def test_every_command_that_starts_workers_checks_the_rules(tmp_path, arguments, rule):
    (recipe := tmp_path / "recipe.yaml").write_text(BASE)
    result = run_cli(*(recipe if argument == "RECIPE" else argument for argument in arguments))
    assert (result.returncode, f"[{rule}]" in result.stderr) == (2, True)
