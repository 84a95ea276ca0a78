"""What people type who come from vLLM or SGLang works, or the error says what to type."""

import shlex

import pytest
import typer.main
from typer.testing import CliRunner

from pdmesh.cli.commands import app
from pdmesh.config import hints
from pdmesh.config.names import ALIASES
from pdmesh.config.settings import ROLES, SETTING_NAMES, GatewaySettings
from pdmesh.config.sources import from_flags, secret_variables, to_flags
from pdmesh.errors import StartupError
from pdmesh.launch import launchers

RECIPE = """
version: 1
model: org/model
prefill: {page_size: 8}
decode: {page_size: 8}
"""


class LaunchedError(Exception):
    pass


@pytest.fixture
def up(monkeypatch, tmp_path):
    """Runs a command line in an empty folder with a recipe, as far as the plan that it launches."""

    def stop_at_launch(name, plan, resources):
        raise LaunchedError(plan)

    monkeypatch.setattr(launchers, "choose", stop_at_launch)
    monkeypatch.setattr("pdmesh.cli.up.configure_logs", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipe.yaml").write_text(RECIPE)

    def up(line, command="up"):
        with pytest.raises(LaunchedError) as launched:
            app([command, *shlex.split(line)], "pdmesh", standalone_mode=False)
        return launched.value.args[0]

    return up


def process(line):
    role, *words = shlex.split(line)
    return from_flags(ROLES[role], role, words, {})


def of_workers(plan, setting):
    return [getattr(worker, setting) for worker in plan.workers]


@pytest.mark.parametrize(
    ("key", "text", "setting", "value"),
    [
        ("max_model_len", "2048", "context_length", 2048),
        ("max_num_seqs", "7", "max_running_requests", 7),
        ("gpu_memory_utilization", "0.5", "mem_fraction_static", 0.5),
        ("max_num_batched_tokens", "512", "chunked_prefill_size", 512),
        ("block_size", "32", "page_size", 32),
        ("tp", "2", "tensor_parallel_size", 2),
        ("dp", "2", "data_parallel_size", 2),
        ("enable_prefix_caching", "false", "prefix_cache", False),
        ("dtype", "half", "dtype", "float16"),
        ("kv_cache_dtype", "fp8", "kv_cache_dtype", "fp8_e4m3"),
        ("speculative_algorithm", "NEXTN", "speculative_algorithm", "nextn"),
    ],
)
def test_other_servers_names_work_as_flags_overrides_and_keys(up, key, text, setting, value):
    dashed = key.replace("_", "-")
    assert getattr(process(f"decode --{dashed} {text}"), setting) == value
    assert getattr(process(f"decode --{key}={text}"), setting) == value
    with open("own.yaml", "w") as file:
        file.write(f"version: 1\nworkers: {{{dashed}: {text}}}\nprefill: {{}}\ndecode: {{}}")
    for form in (f"--{dashed} {text}", f"--set {key}={text}", f"--set workers.{key}={text}"):
        assert of_workers(up(form), setting) == [value, value]
        assert of_workers(up(f"recipe.yaml {form}"), setting) == [value, value]
    assert of_workers(up("own.yaml"), setting) == [value, value]


def test_every_alias_and_equivalent_leads_to_something_that_exists():
    assert set(ALIASES.values()) <= SETTING_NAMES
    assert not ALIASES.keys() & SETTING_NAMES
    assert {each.name for each in hints.EQUIVALENTS.values()} - SETTING_NAMES == {
        *("count", "environment", "container"),
        *("url", "requests", "concurrency", "input_len", "output_len", "rate"),
    }


@pytest.mark.parametrize(
    ("setting", "given", "meant"),
    [
        ("tool_call_parser", "qwen25", "hermes"),
        ("tool_call_parser", "qwen3_coder", "qwen3_xml"),
        ("tool_call_parser", "llama3", "llama3_json"),
        ("tool_call_parser", "deepseekv3", "deepseek_v3"),
        ("tool_call_parser", "deepseek_v32", "deepseek_dsml"),
        ("reasoning_parser", "deepseek_r1", "qwen3"),
        ("reasoning_parser", "deepseek-r1", "qwen3"),
    ],
)
def test_other_servers_names_for_parsers_work(setting, given, meant):
    assert getattr(GatewaySettings(**{setting: given}), setting) == meant


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("decode --disable-radix-cache", "use --prefix-cache false"),
        ("decode --no-enable-prefix-caching", "use --prefix-cache false"),
        ("decode --no-prefix-cache", "use --prefix-cache false"),
        ("decode --disable-dp-attention", "use --enable-dp-attention false"),
        ("decode --enforce-eager", "use --cuda-graphs false"),
        ("decode -ep", "use --expert-parallel-size N"),
        ("prefill --disable-cuda-graph", "--cuda-graphs false, is a setting of decode"),
        ("decode --api-key k", "it is a setting of gateway"),
        ("gateway --tp 2", "it is a setting of workers"),
        ("decode --pp-size 2", "no pipeline parallelism"),
        ("decode --trust-remote-code", "remove it"),
        ("decode --max-model-lne 9", "did you mean --max-model-len?"),
        ("decode --prot 9", "did you mean --port?"),
        ("decode org/model", "as in --model ORG/MODEL"),
    ],
)
def test_a_flag_that_a_process_lacks_gets_advice(line, advice):
    with pytest.raises(StartupError) as refusal:
        process(line)
    assert advice in str(refusal.value)


@pytest.mark.parametrize(
    "name", ["moe-data-parallel-size", "mm-attention-backend", "dwdp-size", "max-tokens", "zzz"]
)
def test_a_name_that_only_resembles_a_setting_gets_no_guess(name):
    with pytest.raises(StartupError, match=f"--{name}; see `pdmesh decode --help`"):
        process(f"decode --{name} 2")


def test_up_sends_each_flag_to_the_processes_that_have_it(up):
    plan = up(
        "--enable-prefix-caching org/model -tp 2 --served-model-name chat --api-key hunter2 "
        "--model-revision v2 --log-level debug --cuda-graphs false --lease-s 3 --port 9000"
    )
    serving = [plan.gateway, *plan.workers]
    assert {(s.model, s.model_revision, s.model_name) for s in serving} == {
        ("org/model", "v2", "chat")
    }
    assert of_workers(plan, "tensor_parallel_size") == [2, 2]
    assert plan.workers[1].cuda_graphs is False
    assert (plan.bootstrap.lease_s, plan.gateway.port) == (3, 9000)
    assert {settings.log_level for settings in [plan.bootstrap, *serving]} == {"debug"}


@pytest.mark.parametrize("recipe", ["", "recipe.yaml"])
def test_secrets_given_to_up_reach_its_children_only_as_variables(up, recipe):
    plan = up(f"{recipe} --api-key hunter2 --admin-api-key hunter3 --cluster-token hunter4")
    for settings in [plan.bootstrap, plan.gateway, *plan.workers]:
        assert "hunter" not in " ".join(to_flags(settings))
        assert secret_variables(settings)["PDMESH_CLUSTER_TOKEN"] == "hunter4"
    assert secret_variables(plan.gateway)["PDMESH_API_KEY"] == "hunter2"


@pytest.mark.parametrize("recipe", ["", "recipe.yaml"])
def test_a_roles_own_value_wins_over_one_for_all(up, recipe):
    for shared in ("--page-size 32", "--set page_size=32"):
        plan = up(f"{recipe} --set decode.page_size=64 {shared}")
        assert of_workers(plan, "page_size") == [32, 64]


def test_a_value_that_looks_like_a_flag_stays_a_value(up):
    plan = up("--sample --tp --engine vllm --engine-args --enable_lora --revision=-a_b")
    assert of_workers(plan, "engine_args") == ["--enable_lora"] * 2
    assert of_workers(plan, "revision") == ["-a_b"] * 2
    assert of_workers(plan, "tensor_parallel_size") == [1, 1]


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("--max-queued-requests 9", "--set gateway.max_queued_requests=VALUE or --set prefill."),
        ("--set port=9", "--set gateway.port=VALUE"),
        ("--set page_sise=9", "did you mean page_size?"),
        ("recipe.yaml --set page_sise=9", "did you mean page_size?"),
        ("--set workers.disable_radix_cache=true", "use prefix_cache=false"),
        ("--set gateway.max_model_len=9", "it is a setting of workers"),
        ("--set decode.count=2", "--decode N"),
        ("recipe.yaml --set decode.replicas=2", "use count"),
        ("recipe.yaml --set decode.enforce_eager=true", "use cuda_graphs: false"),
        ("recipe.yaml --set decode.zzz=1", "see docs/settings.md"),
        ("recipe.yaml --set resources.zzz=1", "its keys are account, "),
        ("--trust-remote-code --enforce-eager", "checkpoint\nunknown flag --enforce-eager; use"),
        ("--tp --port 9", "--tp needs a value"),
        ("org/model --model org/other", "two models"),
        ("recipes/missing.yaml", "can't be read: No such file"),
        ("./missing", "no such file or folder"),
        (".", "it has no config.json"),
    ],
)
def test_up_says_what_to_type(up, line, advice):
    with pytest.raises(StartupError) as refusal:
        up(line)
    assert advice in str(refusal.value)


def test_a_mistyped_path_in_a_folder_is_not_taken_for_a_model(up, tmp_path):
    (tmp_path / "recipes").mkdir()
    with pytest.raises(StartupError, match="no such file or folder"):
        up("recipes/missing")


@pytest.mark.parametrize("command", ["up", "serve"])
def test_a_name_on_the_hub_or_a_folder_is_served(up, model, command):
    for name in ("Qwen/Qwen2.5-0.5B", str(model)):
        plan = up(name, command)
        assert {plan.gateway.model, *of_workers(plan, "model")} == {name}


@pytest.mark.parametrize(("label", "num_warnings"), [("no-such-branch", 0), ("12fd25f", 1)])
def test_revision_stays_a_label_and_warns_if_it_looks_like_a_commit(
    up, caplog, label, num_warnings
):
    plan = up(f"--revision {label}")
    assert {(w.revision, w.model_revision) for w in plan.workers} == {(label, None)}
    assert caplog.text.count("set model_revision") == num_warnings


def test_a_benchmark_names_its_own_flags_for_vllms(up):
    with pytest.raises(StartupError, match=r"use --url\n.*use --requests"):
        up("serve --base-url x --num-prompts 9", "bench")


def commands(command, path=()):
    yield path
    for name, subcommand in getattr(command, "commands", {}).items():
        if name not in ROLES:  # These become another program.
            yield from commands(subcommand, (*path, name))


@pytest.mark.parametrize("path", list(commands(typer.main.get_command(app))), ids=" ".join)
def test_help_reads_plainly(path, monkeypatch):
    monkeypatch.setattr("pdmesh.cli.commands.raise_on_sigint", lambda: None)
    result = CliRunner().invoke(app, [*path, "--help"])
    assert result.exit_code == 0
    assert "--help" in result.output
    for noise in ("<bool>", "<str>", "<int", "default: (", "[[", "{", "None"):
        assert noise not in result.output
