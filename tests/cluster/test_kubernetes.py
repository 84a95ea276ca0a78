"""Applies rendered manifests to a real Kubernetes API server on loopback. No pod runs."""

import json
import secrets
import shutil
import subprocess

import pytest
import trustme
import yaml

from pdmesh.launch import kubernetes
from pdmesh.recipes.load import RecipeOptions, load
from tests.support.hosts import need_own_network
from tests.support.needs import need
from tests.support.ports import free_port
from tests.support.processes import Process, eventually
from tests.support.shared import ROOT
from tests.support.wide_recipes import wide_recipes

pytestmark = pytest.mark.timeout(400)

SPANNING = f"""\
version: 1
name: {"n" * 40}
model: org/model
resources: {{gpus_per_node: 4, rdma_resource: rdma/hca}}
prefill: {{tp_size: 4}}
decode: {{name: {"d" * 32}, count: 2, tp_size: 8}}
"""


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    need(all(map(shutil.which, ["etcd", "kube-apiserver", "kubectl"])), "Kubernetes' programs")
    need_own_network()
    folder = tmp_path_factory.mktemp("kubernetes")
    token = secrets.token_hex(16)
    (folder / "tokens.csv").write_text(f"{token},tests,1,system:masters\n")
    trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.write_to_path(folder / "account.key")
    etcd_url = f"http://127.0.0.1:{free_port()}"
    port = free_port()
    etcd = [
        *("etcd", f"--data-dir={folder}/etcd", "--unsafe-no-fsync"),
        *(f"--listen-client-urls={etcd_url}", f"--advertise-client-urls={etcd_url}"),
        f"--listen-peer-urls=http://127.0.0.1:{free_port()}",
    ]
    server = [
        *("kube-apiserver", f"--etcd-servers={etcd_url}", f"--cert-dir={folder}"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={port}"),
        *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/16"),
        f"--token-auth-file={folder}/tokens.csv",
        f"--service-account-key-file={folder}/account.key",
        f"--service-account-signing-key-file={folder}/account.key",
        "--service-account-issuer=https://tests.invalid",
        "--disable-admission-plugins=ServiceAccount",  # No controller makes the default account.
    ]
    client = [
        *("kubectl", "--kubeconfig=/dev/null", f"--cache-dir={folder}/cache", f"--token={token}"),
        *(f"--server=https://127.0.0.1:{port}", f"--certificate-authority={folder}/apiserver.crt"),
    ]

    def kubectl(*arguments, text=None):
        return subprocess.run([*client, *arguments], input=text, capture_output=True, text=True)

    with Process(etcd), Process(server):
        eventually(lambda: kubectl("get", "namespace", "default").returncode == 0, "the server")
        yield kubectl


def check_accepted(kubectl, manifests):
    """A warning fails too, since the server only warns of much that is wrong in a pod."""
    options = "--dry-run=server", "--validate=strict", "--warnings-as-errors"
    result = kubectl("create", *options, "--filename=-", text=manifests)
    assert result.returncode == 0, result.stderr
    assert len(result.stdout.splitlines()) == len(list(yaml.safe_load_all(manifests)))


def first_variant(file):
    return next(iter(load(str(file), RecipeOptions(), {}).recipes.values()))


def test_the_server_accepts_the_manifests_of_the_projects_recipes(kubectl):
    for file in (ROOT / "recipes").rglob("*.yaml"):
        check_accepted(kubectl, kubernetes.render(first_variant(file)))


def test_the_server_accepts_the_manifests_of_every_public_wide_recipe(kubectl):
    for recipe in wide_recipes():
        check_accepted(kubectl, kubernetes.render(recipe))


def test_spanning_workers_with_the_longest_names_apply_scale_and_make_valid_pods(kubectl, tmp_path):
    (tmp_path / "recipe.yaml").write_text(SPANNING)
    manifests = kubernetes.render(first_variant(tmp_path / "recipe.yaml"))
    assert kubectl("apply", "--filename=-", text=manifests).returncode == 0
    selector = f"--selector=app.kubernetes.io/component={'d' * 32}"
    assert kubectl("scale", "statefulset", selector, "--replicas=3").returncode == 0
    sets = json.loads(kubectl("get", "statefulset", "--output=json").stdout)["items"]
    assert [each["spec"]["replicas"] for each in sets] == [3, 3]

    for each in sets:  # This is the pod that the set's controller would ask for.
        name = each["metadata"]["name"]
        pod = {"apiVersion": "v1", "kind": "Pod", **each["spec"]["template"]}
        pod["metadata"]["name"] = pod["spec"]["hostname"] = f"{name}-2"
        pod["metadata"]["labels"]["controller-revision-hash"] = f"{name}-{'h' * 10}"
        pod["spec"]["subdomain"] = each["spec"]["serviceName"]
        check_accepted(kubectl, json.dumps(pod))

    refused = kubectl("apply", "--filename=-", text=manifests.replace("pod-index']", "pod-index"))
    assert "fieldPath" in refused.stderr
