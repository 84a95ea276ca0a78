"""Manifests follow Kubernetes' schemas, and no value can break out of a script."""

import os
import shlex
import subprocess
from collections import Counter

import kubernetes_validate
import pytest
import yaml

from pdmesh.config.settings import ROLES
from pdmesh.config.sources import from_flags
from pdmesh.errors import StartupError
from pdmesh.launch import kubernetes, slurm
from tests.support.shared import ROOT
from tests.support.wide_recipes import wide_recipes

HOSTILE = "a b'c\"d $(touch ran) `touch ran` ; $HOME\n#SBATCH --wrong"
RECIPE = {
    "version": 1,
    "name": HOSTILE,
    "model": HOSTILE,
    "resources": {
        "nodes": 2,
        "gpus_per_node": 4,
        "rdma_resource": "rdma/hca",
        "time_limit": "1:00:00",
    },
    "environment": {"OWN": HOSTILE},
    "prefill": {"count": 2, "tp_size": 2},
    "decode": {"tp_size": 4, "revision": HOSTILE},
    "gateway": {"api_key": "hunter2"},
    "benchmark": {"concurrency": "1x2"},
}
SPANNING = "decode.tp_size=8", "resources.nodes=3"


def test_every_manifest_follows_the_schema(read):
    recipes = [*read(RECIPE, *SPANNING).recipes.values()]
    for file in (ROOT / "recipes").rglob("*.yaml"):
        recipes += [*read(file.read_text()).recipes.values()][:1]
    for recipe in recipes:
        for manifest in yaml.safe_load_all(kubernetes.render(recipe)):
            kubernetes_validate.validate(manifest, "1.33", strict=True)


def test_pods_have_their_settings_probes_draining_and_devices(read):
    text = kubernetes.render(read(RECIPE).recipes[""])
    assert "hunter2" not in text
    deployments = [m["spec"] for m in yaml.safe_load_all(text) if m["kind"] == "Deployment"]
    assert [spec["replicas"] for spec in deployments] == [1, 2, 2, 1]
    for pod in (spec["template"]["spec"] for spec in deployments):
        (container,) = pod["containers"]
        role, arguments = container["name"], [a.replace("$$", "$") for a in container["args"]]
        settings = from_flags(ROLES[role], role, arguments, {})
        assert pod["terminationGracePeriodSeconds"] > getattr(settings, "drain_timeout_s", 0)
        probe = container["readinessProbe"]
        assert (probe.get("grpc") or probe["httpGet"])["port"] == settings.port
    assert (settings.revision, settings.device) == (HOSTILE, "cuda")
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 4, "rdma/hca": 1}


def test_pods_have_memory_tolerations_time_to_start_and_a_capability_that_works(read):
    def specs(*overrides):
        text = kubernetes.render(read(RECIPE, *overrides).recipes[""])
        return [m["spec"] for m in yaml.safe_load_all(text) if m["kind"] == "Deployment"]

    def memory(spec):
        return spec["template"]["spec"]["containers"][0]["resources"]["requests"]["memory"]

    assert list(map(memory, specs())) == ["256Mi", "1Gi", "32Gi", "64Gi"]
    assert memory(specs("resources.memory_per_rank_gb=5")[-1]) == "20Gi"
    for spec in specs():
        pod = spec["template"]["spec"]
        (container,) = pod["containers"]
        probe = container["startupProbe"]
        assert spec["progressDeadlineSeconds"] > probe["periodSeconds"] * probe["failureThreshold"]
        is_worker = container["name"] in ("prefill", "decode")
        tolerated = [each["key"] for each in pod.get("tolerations", [])]
        assert tolerated == (["nvidia.com/gpu"] if is_worker else [])
    security = container["securityContext"]
    assert (security["runAsUser"], security["capabilities"]) == (0, {"add": ["IPC_LOCK"]})
    on_cpu = specs("resources=")[-1]["template"]["spec"]
    assert not {"tolerations", "securityContext"} & {*on_cpu, *on_cpu["containers"][0]}


def pod_settings(stateful_set, index):
    (container,) = stateful_set["spec"]["template"]["spec"]["containers"]
    arguments = [each.replace("$(POD_INDEX)", str(index)) for each in container["args"]]
    return from_flags(ROLES[container["name"]], container["name"], arguments, {})


def test_the_pods_of_one_index_are_a_worker_and_find_its_first_node(read):
    recipe = read(RECIPE, *SPANNING, "name=wide", "decode.count=2", "resources.nodes=5").recipes[""]
    objects = list(yaml.safe_load_all(kubernetes.render(recipe)))
    sets = [each for each in objects if each["kind"] == "StatefulSet"]
    assert [each["metadata"]["name"] for each in sets] == ["wide-decode-node0", "wide-decode-node1"]
    (service,) = (each["spec"] for each in objects if each["spec"].get("clusterIP") == "None")
    assert service["publishNotReadyAddresses"]
    for node_rank, each in enumerate(sets):
        settings = pod_settings(each, 1)
        assert settings.first_node == ("wide-decode-node0-1.wide-decode", 29501)
        assert (settings.node_rank, settings.num_nodes) == (node_rank, 2)
        assert (each["spec"]["replicas"], each["spec"]["serviceName"]) == (2, "wide-decode")
        template = each["spec"]["template"]
        assert service["selector"].items() <= template["metadata"]["labels"].items()
        assert template["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == 4


def srun_calls(script, folder):
    """Runs the script with an srun that only records its arguments and its variables."""
    programs = {
        "scontrol": "#!/bin/sh\necho one; echo two; echo three",
        "srun": "#!/bin/bash\nprintf '%s\\0' \"$@\" >$$.call; env >$$.env\n"
        'case " $* " in *" status "* | *" bench "*) sleep 0.3 ;; *) exec sleep 3 ;; esac',
    }
    for name, source in programs.items():
        (folder / name).write_text(source)
        (folder / name).chmod(0o755)
    environ = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}", "PDMESH_API_KEY": "k"}
    environ |= dict.fromkeys(["SLURM_JOB_NODELIST", "SLURM_JOB_NAME", "SLURM_JOB_ID"], "x")
    environ.pop("HF_HOME", None)
    subprocess.run(["bash", "-c", script], cwd=folder, env=environ, check=True, timeout=60)
    return [file.read_text().split("\0") for file in folder.glob("*.call")]


def directives(script):
    return [line.removeprefix("#SBATCH ") for line in script.partition("set -euo")[0].splitlines()]


def test_values_reach_srun_as_they_were_written(read, tmp_path):
    script = slurm.render(read(RECIPE, *SPANNING).recipes[""])
    assert "hunter2" not in script
    assert directives(script)[2:] == [
        *("--nodes=3", "--ntasks-per-node=1", "--cpus-per-task=16", "--gpus-per-node=4"),
        *("--mem=0", "--time=1:00:00", "--exclusive"),
    ]
    workers = [call for call in srun_calls(script, tmp_path) if {"prefill", "decode"} & {*call}]
    assert not (tmp_path / "ran").exists()
    assert all({f"OWN={HOSTILE}", f"--model={HOSTILE}"} <= {*call} for call in workers)
    places = ("--nodelist", "--device", "--node-rank", "--dist-init-addr")
    assert sorted(sorted(a for a in call if a.startswith(places)) for call in workers) == [
        ["--device=cuda:0", "--dist-init-addr=one", "--node-rank=0", "--nodelist=one"],
        ["--device=cuda:0", "--dist-init-addr=one", "--node-rank=1", "--nodelist=two"],
        ["--device=cuda:0", "--nodelist=three"],
        ["--device=cuda:2", "--nodelist=three"],
    ]


def test_a_container_gets_the_gpus_the_nics_and_the_models_folder(read, tmp_path):
    model = tmp_path / "a model"
    work = tmp_path / "work"
    for folder in (model, work):
        folder.mkdir()
    overrides = "container=image:1.0", "gateway.chat_template=/only/in/the/image"
    recipe = read(RECIPE, *overrides, "resources.memory_per_rank_gb=10", model=str(model))
    script = slurm.render(recipe.recipes[""])
    assert "--mem=44G" in directives(script)
    for call in srun_calls(script, work):
        assert f"--container-mounts={work}:{work},{model}:{model}" in call
    variables = set(next(work.glob("*.env")).read_text().splitlines())
    assert {
        "NVIDIA_DRIVER_CAPABILITIES=compute,utility",
        "MELLANOX_VISIBLE_DEVICES=all",
    } <= variables
    assert "NVIDIA_VISIBLE_DEVICES=all" in variables or "NVIDIA_VISIBLE_DEVICES" in os.environ


def test_spanning_workers_that_start_on_one_node_have_their_own_ports(read):
    overrides = "prefill.nnodes=2", "decode.nnodes=2"
    started = started_nodes(slurm.render(read(RECIPE, *overrides).recipes[""]))
    firsts = [(node, each.dist_init_port) for node, each in started if each.node_rank == 0]
    assert sorted(firsts) == [(0, 29501), (0, 29502), (0, 29503)]


@pytest.mark.parametrize("target", [slurm, kubernetes])
def test_a_node_with_more_ranks_than_gpus_is_refused(read, target):
    with pytest.raises(StartupError, match="has 8 ranks on a node"):
        target.render(read(RECIPE, *SPANNING, "decode.nnodes=1").recipes[""])


def started_nodes(script):
    """Returns the job's node and the settings of each worker process that the script starts."""
    started = []
    for command in script.partition("keep gateway")[2].split(" &\n")[1:-2]:
        words = shlex.split(command)
        role, *flags = words[words.index("pdmesh") + 1 :] if "pdmesh" in words else [None]
        if role:
            flags = [flag for flag in flags if flag.startswith("--") and "${" not in flag]
            node = int(words[words.index("start") + 1])
            started.append((node, from_flags(ROLES[role], role, flags, {})))
    return started


@pytest.mark.slow
def test_every_public_wide_recipe_puts_each_rank_on_a_gpu_of_its_own():
    for recipe in wide_recipes():
        script = slurm.render(recipe)
        subprocess.run(["bash", "-n"], input=script, text=True, check=True)
        gpus = Counter()
        ranks = Counter()
        for node, settings in started_nodes(script):
            own = settings.ranks_of_node(settings.node_rank)
            gpus.update((node, settings.first_gpu + index) for index in range(len(own)))
            ranks.update((settings.worker_id, rank) for rank in own)
        resources = recipe.resources
        assert len(gpus) == len(ranks) == gpus.total() == recipe.num_ranks, recipe.name
        assert all(node < resources.nodes and gpu < resources.gpus_per_node for node, gpu in gpus)

        num_gpus = 0
        for manifest in yaml.safe_load_all(kubernetes.render(recipe)):
            if template := manifest["spec"].get("template"):
                limits = template["spec"]["containers"][0]["resources"].get("limits", {})
                assert limits.get("nvidia.com/gpu", 0) <= resources.gpus_per_node
                num_gpus += manifest["spec"]["replicas"] * limits.get("nvidia.com/gpu", 0)
        assert num_gpus == recipe.num_ranks, recipe.name
