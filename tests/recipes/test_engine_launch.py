"""Launchers start each worker under its own interpreter, and place vLLM's workers as it needs."""

import asyncio
import json
import os
import shlex
import sys
import venv
from dataclasses import replace

import pytest
import yaml

from pdmesh.config.settings import DecodeSettings
from pdmesh.config.sources import from_flags
from pdmesh.errors import StartupError
from pdmesh.launch import interpreter, kubernetes, launchers, slurm
from pdmesh.launch.plan import UpOptions, default_recipe, expand, make_plan, with_profiling
from pdmesh.recipes.sections import Resources
from pdmesh.runtime.cores import Machine
from tests.support.processes import run_cli

FOUR_CORES = Machine(tuple((core,) for core in range(4)))
MIXED = {"version": 1, "container": "image:1", "prefill": {}, "decode": {"engine": "vllm"}}


@pytest.fixture
def python(tmp_path):
    """An interpreter that has an empty package named vllm, and prints a service's command line."""
    (tmp_path / "vllm.py").touch()
    script = tmp_path / "python"
    script.write_text(
        "#!/bin/sh\n"
        f'[ "$2" = -c ] && PYTHONPATH={tmp_path} exec {sys.executable} "$@"\n'
        'printf "%s\\n" "$@"\n'
    )
    script.chmod(0o755)
    return script


@pytest.fixture
def unknown_model(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    config = {"architectures": ["NewForCausalLM"], "vocab_size": 321, "n_positions": 64}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").touch()
    (folder / "model.safetensors").touch()
    return folder


def plan_of(*overrides, **options):
    return expand(default_recipe(UpOptions(port=0, overrides=overrides, **options), {}))


def choose(model, *overrides):
    return launchers.choose("local", plan_of(*overrides, model=str(model)), Resources())


def test_a_lone_worker_becomes_its_interpreter_with_the_same_flags(python, tmp_path):
    flags = ["--engine", "vllm", "--engine-python=~/python", "--engine-args", "--enforce-eager"]
    result = run_cli("decode", *flags, env=os.environ | {"HOME": str(tmp_path)})
    assert result.stdout.split() == ["-P", "-m", "pdmesh.services.decode", *flags]


def test_a_lone_worker_with_a_missing_interpreter_exits_with_one_line(tmp_path):
    result = run_cli("prefill", env=os.environ | {"PDMESH_ENGINE_PYTHON": f"{tmp_path}/gone"})
    assert result.returncode == 2
    assert result.stderr.startswith(f"pdmesh: engine_python is {tmp_path}/gone, which doesn't")


def test_a_supervised_vllm_worker_runs_under_its_interpreter_on_any_architecture(
    python, unknown_model, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    launcher = choose(unknown_model, "workers.engine=vllm", "workers.engine_python=./python")
    settings = launcher.plan.workers[1]
    child = replace(launcher, log_folder=tmp_path).child("decode", settings)

    async def run():
        await child.start()
        return await child.wait()

    assert (*launcher.vocab_sizes.values(), asyncio.run(run())) == (321, 0)
    words = (tmp_path / "decode-0.log").read_text().splitlines()
    assert words[:3] == ["-P", "-m", "pdmesh.services.decode"]
    assert from_flags(DecodeSettings, "decode", words[3:], {}) == settings


def test_one_built_in_worker_refuses_an_unknown_architecture_and_points_to_vllm(
    python, unknown_model
):
    with pytest.raises(StartupError, match=r"NewForCausalLM.*engine=vllm"):
        choose(unknown_model, "decode.engine=vllm", f"decode.engine_python={python}")


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("gone", "doesn't exist"),
        ("folder", "is not an executable file"),
        ("text", "is not an executable file"),
        ("junk", "doesn't run as Python"),
        ("old", r"doesn't run as Python 3.11 or later \(Unknown option: -P\)"),
        ("bare/bin/python", "lacks pdmesh and vllm"),
    ],
)
def test_a_useless_interpreter_is_refused_before_the_model_is_read(
    tmp_path, monkeypatch, name, reason
):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    (tmp_path / "folder").mkdir()
    (tmp_path / "text").touch()
    for program, text in {"junk": "?", "old": "#!/bin/sh\necho Unknown option: -P >&2"}.items():
        (tmp_path / program).write_text(text)
        (tmp_path / program).chmod(0o755)
    venv.create(tmp_path / "bare", symlinks=True)
    overrides = "decode.engine=vllm", f"decode.engine_python={tmp_path / name}"
    with pytest.raises(StartupError, match=f"engine_python is {tmp_path / name}, which {reason}"):
        choose(tmp_path / "no-model", *overrides)


def test_vllm_without_engine_python_must_be_in_pdmeshs_own_interpreter(tmp_path, monkeypatch):
    venv.create(tmp_path, symlinks=True)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bin" / "python"))
    with pytest.raises(StartupError, match=r"engine is vllm, .* set engine_python"):
        interpreter.check(DecodeSettings(engine="vllm"), {})


def test_an_interpreter_is_found_on_the_path_and_its_link_is_not_resolved(tmp_path):
    (tmp_path / "linked").symlink_to(sys.executable)
    settings = DecodeSettings(engine_python="linked")
    assert interpreter.find(settings, {"PATH": str(tmp_path)}) == str(tmp_path / "linked")


def test_vllm_workers_get_their_own_cores_and_share_none():
    options = UpOptions(prefill=2, decode=2, overrides=["decode.engine=vllm"])
    plan = make_plan(options, FOUR_CORES, {})
    assert [worker.cpus for worker in plan.workers] == ["0", "1", "2", "3"]
    assert [worker.worker_id for worker in plan.core_sharing_workers] == ["prefill-0", "prefill-1"]


def test_vllm_workers_take_the_gpus_that_there_are_and_keep_their_memory_share_without():
    options = UpOptions(overrides=["workers.engine=vllm", "workers.mem_fraction_static=0.2"])
    on_gpus = make_plan(options, replace(FOUR_CORES, num_gpus=2), {}).workers
    assert [worker.device for worker in on_gpus] == ["cuda:0", "cuda:1"]
    on_cpus = make_plan(options, FOUR_CORES, {}).workers
    assert {(worker.device, worker.mem_fraction_static) for worker in on_cpus} == {("cpu", 0.2)}


def test_only_built_in_workers_are_profiled(read):
    steps = {"start_step": 1, "stop_step": 2}
    recipe = read(MIXED | {"profiling": {"prefill": steps, "decode": steps}}).recipes[""]
    groups = with_profiling(recipe, "profiles").groups
    assert [group.settings.profile_steps for group in groups] == ["1-2", None]


@pytest.mark.parametrize("target", [slurm, kubernetes])
def test_a_rendered_worker_gets_only_its_own_engines_flags(read, target):
    shared = "workers.kv_layout=hnd", "workers.engine_args=--enforce-eager"
    text = target.render(read(MIXED, *shared).recipes[""])
    assert text.count("--kv-layout=hnd") == text.count("--engine-args=--enforce-eager") == 1


def test_a_slurm_job_leaves_the_interpreters_path_to_its_node(read):
    arguments = """--compilation-config '{"mode": 0}'"""
    overrides = "decode.engine_python=venv/bin/python", f"decode.engine_args={arguments}"
    script = slurm.render(read(MIXED, *overrides).recipes[""])
    (line,) = (line for line in script.splitlines() if line.startswith("keep decode-0"))
    expected = {"--engine-python=venv/bin/python", f"--engine-args={arguments}"}
    assert expected <= set(shlex.split(line))


def test_kubernetes_refuses_a_relative_interpreter(read):
    with pytest.raises(StartupError, match=r"engine_python is venv/bin/python, .* absolute path"):
        kubernetes.render(read(MIXED, "decode.engine_python=venv/bin/python").recipes[""])


def test_a_vllm_pod_has_shared_memory_and_a_cache_volume_that_the_recipe_may_move(read):
    text = kubernetes.render(read(MIXED, "environment.TRITON_CACHE_DIR=/own").recipes[""])
    *_, decode = (each for each in yaml.safe_load_all(text) if each["kind"] == "Deployment")
    pod = decode["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    mounts = {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}
    volumes = {volume["name"]: volume["emptyDir"] for volume in pod["volumes"]}
    variables = {each["name"]: each.get("value") for each in container["env"]}
    assert volumes[mounts["/dev/shm"]] == {"medium": "Memory"}
    assert volumes[mounts[variables["VLLM_CACHE_ROOT"]]] == {}
    assert variables["TRITON_CACHE_DIR"] == "/own"


def test_on_ray_a_vllm_worker_has_one_bundle_and_an_absolute_interpreter(tmp_path, monkeypatch):
    from pdmesh.launch import ray_cluster

    node = {"Alive": True, "Resources": {"CPU": 32, "GPU": 4}}
    monkeypatch.setattr(ray_cluster, "join_cluster", lambda: "127.0.0.1")
    monkeypatch.setattr(ray_cluster.ray, "nodes", lambda: [node, node])
    monkeypatch.chdir(tmp_path)

    def place(replicas):
        settings = "engine=vllm", "engine_python=venv/python", "tp_size=2", f"dp_size={replicas}"
        plan = plan_of(*(f"decode.{each}" for each in settings), prefill=0)
        return ray_cluster.place(plan, Resources(gpus_per_node=4)).workers

    (worker,) = place(replicas=2)
    assert (worker.num_nodes, worker.device, worker.num_threads) == (1, "cuda", 16)
    assert worker.engine_python == str(tmp_path / "venv" / "python")
    with pytest.raises(StartupError, match=r"needs 1 nodes with .*'GPU': 8"):
        place(replicas=4)
