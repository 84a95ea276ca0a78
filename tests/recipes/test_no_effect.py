"""A setting that has no effect is accepted, with a warning that names it and gives the reason."""

import json

import pytest

from pdmesh.config import no_effect
from pdmesh.config.settings import ROLES, BootstrapSettings, GatewaySettings
from pdmesh.config.sources import from_flags
from pdmesh.launch import kubernetes, slurm
from pdmesh.launch.plan import UpOptions, default_recipe
from pdmesh.recipes import rules
from pdmesh.recipes.recipe import Group, Recipe
from tests.support.processes import run_cli

BASE = "version: 1\nmodel: m\nprefill: {count: 1}\ndecode: {count: 1}\n"
FAKE = "prefill= decode.transport=fake"
NGRAM = "decode.speculative_algorithm=ngram"
DECODE_ONLY = [
    "heartbeat_s=2",
    "heartbeat_timeout_s=2",
    "decode_attention_backend=torch",
    "speculative_algorithm=ngram",
]
# Each case has the setting, the settings that take its effect away, those that give it back,
# and a part of the reason.
CASES = [
    ("decode.enable_dp_attention=true", "", "decode.tp_size=2 decode.dp_size=2", "one replica"),
    ("decode.host_ranks=4", "decode.device=cuda:1", "decode.device=cpu", "GPU"),
    ("decode.cuda_graphs=true", "", "decode.device=auto", "CPU"),
    ("decode.short_prompt_tokens=0", "", "gateway.local_prefill=auto", "is fallback"),
    (
        "decode.target_gap_ms=50",
        "gateway.local_prefill=never",
        "gateway.local_prefill=",
        "is never",
    ),
    (
        "prefill.mamba_full_memory_ratio=2",
        "prefill.max_mamba_cache_size=999",
        "prefill.max_mamba_cache_size=",
        "max_mamba_cache_size",
    ),
    (
        "decode.mamba_track_interval=64",
        "decode.prefix_cache=false",
        "decode.prefix_cache=",
        "prefix_cache",
    ),
    (
        "decode.speculative_num_steps=5",
        f"{NGRAM} decode.speculative_num_draft_tokens=4",
        "decode.speculative_num_draft_tokens=6",
        "stricter",
    ),
    (
        "decode.speculative_num_draft_tokens=5",
        f"{NGRAM} decode.speculative_num_steps=3",
        "decode.speculative_num_steps=4",
        "stricter",
    ),
    ("decode.kv_checksum=true", FAKE, "decode.transport=", "fake transport"),
    ("decode.kv_staging=never", FAKE, "decode.transport=", "fake transport"),
    ("decode.handoff_timeout_s=5", FAKE, "decode.transport=", "fake transport"),
]


def messages(findings):
    assert {(each.rule, each.severity) for each in findings} <= {("no-effect", "warning")}
    return [finding.message for finding in findings]


def named(findings):
    return [message.partition(" has no effect: ")[0] for message in messages(findings)]


def under_up(*overrides, **environ):
    return list(rules.check(default_recipe(UpOptions(overrides=overrides), environ)))


def by_hand(role, *argv, **environ):
    group = Group(role, role, 1, from_flags(ROLES[role], role, argv, environ), environ)
    return list(
        rules.check_lone_worker(Recipe(BootstrapSettings(), GatewaySettings(), [group]), group)
    )


@pytest.fixture(params=["a recipe", "up"])
def check(request, read):
    if request.param == "up":
        return under_up
    return lambda *overrides, **environ: read(BASE, *overrides, environ=environ).findings.found


@pytest.mark.parametrize("assignment", DECODE_ONLY)
def test_a_decode_setting_warns_on_prefill_unless_it_was_meant_for_all(check, assignment):
    name, _, value = assignment.partition("=")
    assert named(check(f"prefill.{assignment}")) == [f"prefill.{name}"]
    assert named(check(f"workers.{assignment}", f"prefill.{assignment}")) == [f"prefill.{name}"]
    assert not check(f"decode.{assignment}")
    assert not check(f"workers.{assignment}")
    assert not check(**{f"PDMESH_{name.upper()}": value})


def test_a_shared_value_warns_if_every_role_that_could_use_it_has_its_own(check):
    found = check("workers.heartbeat_s=2", "decode.heartbeat_s=3")
    assert named(found) == ["workers.heartbeat_s"]


def test_a_shared_value_that_no_role_uses_warns_once(check):
    assert named(check("workers.enable_dp_attention=true")) == ["workers.enable_dp_attention"]
    assert named(check(PDMESH_PROFILER="nsys")) == ["PDMESH_PROFILER"]
    assert named(check("gateway.cluster_tls_name=mesh")) == ["cluster_tls_name"]
    assert not check("gateway.cluster_tls_name=mesh", "gateway.cluster_tls_cert=cert.pem")


@pytest.mark.parametrize(("setting", "without_effect", "with_effect", "reason"), CASES)
def test_a_setting_warns_only_while_others_take_its_effect_away(
    read, setting, without_effect, with_effect, reason
):
    overrides = [setting, *without_effect.split()]
    (message,) = messages(read(BASE, *overrides).findings.found)
    assert message.startswith(f"{setting.partition('=')[0]} has no effect: ")
    assert reason in message
    assert not read(BASE, *overrides, *with_effect.split()).findings.found


def test_turning_off_what_is_not_there_gets_no_warning(check):
    off = "prefill.speculative_algorithm=none", "decode.cuda_graphs=false"
    assert not check(*off, "prefill.decode_attention_backend=auto")


def test_a_heartbeat_without_effect_is_not_also_called_a_long_timeout(check):
    assert named(check("prefill.heartbeat_s=999")) == ["prefill.heartbeat_s"]


def test_profile_settings_warn_without_profile_steps():
    profile = "decode.profiler=torch", "decode.profile_dir=out"
    assert named(under_up(*profile)) == ["decode.profile_dir", "decode.profiler"]
    assert not under_up(*profile, "decode.profile_steps=1-2")


def test_a_worker_started_by_hand_warns_of_flags_and_not_of_variables_for_other_roles():
    assert named(by_hand("prefill", "--heartbeat-s=2")) == ["--heartbeat-s"]
    assert not by_hand("prefill", PDMESH_HEARTBEAT_S="2")
    assert not by_hand("decode", "--heartbeat-s=2")
    assert named(by_hand("decode", PDMESH_PROFILER="nsys")) == ["PDMESH_PROFILER"]
    nsys = "--profiler=nsys", "--profile-steps=1-2"
    assert not by_hand("decode", *nsys)
    assert named(by_hand("decode", *nsys, "--profile-dir=out")) == ["--profile-dir"]


def test_the_tables_of_settings_without_effect_name_real_settings():
    assert no_effect.UNUSED_BY_PREFILL.keys() <= ROLES["prefill"].model_fields.keys()
    assert set(no_effect.UNUSED_BY_FAKE_TRANSPORT) <= ROLES["decode"].model_fields.keys()


@pytest.mark.parametrize("target", [slurm, kubernetes])
def test_a_rendered_prefill_worker_gets_no_flag_that_only_decode_uses(read, target):
    recipe = read(BASE, "workers.heartbeat_s=2").recipes[""]
    assert target.render(recipe).count("--heartbeat-s=2") == 1


def test_validate_accepts_a_setting_without_effect_and_gives_its_line(tmp_path):
    file = tmp_path / "recipe.yaml"
    file.write_text("version: 1\nprefill:\n  heartbeat_s: 2\ndecode: {count: 1}\n")
    result = run_cli("validate", file, "--json")
    (report,) = json.loads(result.stdout)["files"]
    assert result.returncode == 0
    assert [(each["rule"], each["line"]) for each in report["findings"]] == [("no-effect", 3)]


@pytest.mark.parametrize("command", ["up", "run", "prefill"])
def test_every_command_that_starts_workers_logs_the_warning(tmp_path, command):
    """The model's folder is empty, so each command stops soon after its checks."""
    file = tmp_path / "recipe.yaml"
    file.write_text(BASE + "benchmark: {input_len: 8}\n")
    arguments = {
        "up": ["--port=0", "--set=prefill.heartbeat_s=2"],
        "run": [file, "--set=prefill.heartbeat_s=2"],
        "prefill": ["--heartbeat-s=2", "--transport=grpc", "--rdma-gid-index=3"],
    }
    result = run_cli(command, *arguments[command], "--model", tmp_path)
    assert "has no effect: a prefill worker pings no other worker" in result.stderr
