"""Manifests follow Kubernetes' schemas, and no value can break out of a script."""

import json
import os
import subprocess

import kubernetes_validate
import pytest
import yaml

from pdmesh.config.settings import ROLES
from pdmesh.config.sources import from_flags
from pdmesh.errors import StartupError
from pdmesh.launch import kubernetes, slurm
from tests.support.shared import ROOT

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


def test_every_manifest_follows_the_schema(read):
    recipes = [*read(RECIPE).recipes.values()]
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


def test_values_reach_srun_as_they_were_written(read, tmp_path):
    script = slurm.render(read(RECIPE).recipes[""])
    assert "hunter2" not in script
    directives = script.partition("set -euo")[0].splitlines()[1:]
    assert [line.partition("=")[2] for line in directives[1:]] == ["2", "1", "16", "4", "1:00:00"]
    programs = {
        "scontrol": "#!/bin/sh\necho one; echo two",
        "srun": "#!/usr/bin/env python3\nimport json, os, sys, time\n"
        "json.dump(sys.argv[1:], open(f'{os.getpid()}.call', 'w'))\n"
        "time.sleep(1 if {'status', 'bench'} & {*sys.argv} else 6)",
    }
    for name, source in programs.items():
        (tmp_path / name).write_text(source)
        (tmp_path / name).chmod(0o755)
    environ = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PDMESH_API_KEY": "k"}
    environ |= dict.fromkeys(["SLURM_JOB_NODELIST", "SLURM_JOB_NAME", "SLURM_JOB_ID"], "x")
    subprocess.run(["bash", "-c", script], cwd=tmp_path, env=environ, check=True, timeout=60)
    assert not (tmp_path / "ran").exists()
    calls = [json.loads(file.read_text()) for file in tmp_path.glob("*.call")]
    workers = [call for call in calls if {"prefill", "decode"} & {*call}]
    assert all({f"OWN={HOSTILE}", f"--model={HOSTILE}"} <= {*call} for call in workers)
    assert sorted(
        [a for a in call if a.startswith(("--nodelist", "--device"))] for call in workers
    ) == [
        ["--nodelist=one", "--device=cuda:0"],
        ["--nodelist=two", "--device=cuda:0"],
        ["--nodelist=two", "--device=cuda:2"],
    ]


@pytest.mark.parametrize("target", [slurm, kubernetes])
def test_a_worker_that_spans_nodes_is_sent_to_ray(read, target):
    with pytest.raises(StartupError, match="--launcher ray"):
        target.render(read(RECIPE, "decode.tp_size=8", "resources.nodes=3").recipes[""])
