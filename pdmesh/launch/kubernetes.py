"""Renders a recipe's mesh as Kubernetes manifests."""

import hashlib
import logging
import math
import re
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import yaml

from pdmesh.config.settings import (
    DEFAULT_BOOTSTRAP_PORT,
    DEFAULT_HTTP_PORT,
    GatewaySettings,
    Settings,
    WorkerSettings,
    variable,
)
from pdmesh.config.sources import secret_variables, to_flags
from pdmesh.errors import StartupError
from pdmesh.launch import interpreter
from pdmesh.launch.plan import for_cluster, started_groups, with_values
from pdmesh.recipes.recipe import Group, Recipe

log = logging.getLogger(__name__)

Json = dict[str, Any]

GRPC_PORT = 8001
WORKER_PORT = 8100
NUM_GATEWAYS = 2
MAX_NAME_LENGTH = 30
MAX_SET_NAME_LENGTH = 52
"""A StatefulSet's name and a hash become a label of its pods."""
STARTUP_S = 3600
SCHEDULING_S = 600
"""A rollout also waits this long for a pod to get its node and its image."""
MEMORY_REQUESTS = {"bootstrap": "256Mi", "gateway": "1Gi"}
CPU_RANK_MEMORY_GB = 2
GPU_RANK_MEMORY_GB = 16
GPU = "nvidia.com/gpu"
RDMA_SECURITY = {
    "runAsUser": 0,
    "allowPrivilegeEscalation": False,
    "capabilities": {"add": ["IPC_LOCK"]},
}
"""RDMA locks the whole KV pool. Kubernetes gives an added capability only to root's processes."""
POD_INDEX = "metadata.labels['apps.kubernetes.io/pod-index']"
NODE_RANK_LABEL = "pdmesh/node-rank"
ENDPOINT_LAG_S = 5
"""A Service goes on sending to a pod for a moment after it begins to stop."""
GRACE_MARGIN_S = 10
OPTIONAL_SECRETS = {
    "gateway": ["PDMESH_API_KEY", "PDMESH_ADMIN_API_KEY", "HF_TOKEN"],
    "bootstrap": [],
    "prefill": ["HF_TOKEN"],
    "decode": ["HF_TOKEN"],
}
SETTINGS_FROM_POD = {"advertise_host": "status.podIP", "worker_id": "metadata.name"}
STARTUP_TIMING = {"periodSeconds": 5, "failureThreshold": STARTUP_S // 5}
READINESS_TIMING = {"periodSeconds": 2, "timeoutSeconds": 2}
LIVENESS_TIMING = {"periodSeconds": 10}
VLLM_CACHE = "/var/cache/vllm"
VLLM_CACHE_VARIABLES = {
    "VLLM_CACHE_ROOT": VLLM_CACHE,
    "VLLM_CONFIG_ROOT": f"{VLLM_CACHE}/config",
    "TRITON_CACHE_DIR": f"{VLLM_CACHE}/triton",
    "FLASHINFER_WORKSPACE_BASE": VLLM_CACHE,
}
"""vLLM compiles kernels as it starts. On a volume they need no writable home, and outlast a restart
of the container."""


def _literal(text: str) -> str:
    """Kubernetes would expand $(NAME) in arguments and variables."""
    return text.replace("$", "$$")


def _object_name(recipe_name: str) -> str:
    """Returns a DNS label that starts with a letter, and is short enough to take suffixes."""
    name = re.sub("[^a-z0-9]+", "-", recipe_name.lower()).strip("-")
    if not name[:1].isalpha():
        name = f"mesh-{name}"
    return name[:MAX_NAME_LENGTH].rstrip("-")


def _set_name(group_name: str, node_rank: int) -> str:
    """A name that is too long keeps its start, and a hash tells it from those of other groups."""
    suffix = f"-node{node_rank}"
    if len(group_name + suffix) > MAX_SET_NAME_LENGTH:
        suffix = f"-{hashlib.sha256(group_name.encode()).hexdigest()[:6]}{suffix}"
    return group_name[: MAX_SET_NAME_LENGTH - len(suffix)] + suffix


def _pod(container: Json, drain_s: float, **further: object) -> Json:
    return {
        "enableServiceLinks": False,  # The links' variables could be taken for settings.
        "terminationGracePeriodSeconds": math.ceil(drain_s) + GRACE_MARGIN_S,
        "containers": [container],
        **further,
    }


def _replicated(pod: Json, count: int, labels: Json) -> Json:
    """Returns what the specs of a Deployment and of a StatefulSet have in common."""
    template = {"metadata": {"labels": labels}, "spec": pod}
    return {"replicas": count, "selector": {"matchLabels": labels}, "template": template}


def _grpc_probes(settings: Settings) -> Json:
    # The kubelet's gRPC probe can't show a certificate.
    health = {"tcpSocket" if settings.cluster_tls_ca else "grpc": {"port": settings.port}}
    return {
        "startupProbe": {**health, **STARTUP_TIMING},
        "readinessProbe": {**health, **READINESS_TIMING},
        "livenessProbe": {"tcpSocket": {"port": settings.port}, **LIVENESS_TIMING},
    }


def _http_probes(settings: GatewaySettings) -> Json:
    def probe(path: str, timing: Json) -> Json:
        scheme = "HTTPS" if settings.tls_cert else "HTTP"
        request = {"path": path, "port": settings.port, "scheme": scheme}
        return {"httpGet": request, "timeoutSeconds": 5, **timing}

    return {
        "startupProbe": probe("/health", STARTUP_TIMING),
        "readinessProbe": probe("/ready", READINESS_TIMING),
        "livenessProbe": probe("/health", LIVENESS_TIMING),
    }


class _Dumper(yaml.SafeDumper):
    """It writes a value that occurs twice in full, so that either can be edited alone."""

    def ignore_aliases(self, data: object) -> bool:
        return True


class _Manifests:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._name = _object_name(recipe.name)
        self._image = recipe.container or f"pdmesh:{version('pdmesh')}"
        self._bootstrap_port = recipe.bootstrap.port or DEFAULT_BOOTSTRAP_PORT
        self._bootstrap = f"{self._name}-bootstrap:{self._bootstrap_port}"

    def _labels(self, component: str) -> Json:
        names = {"name": "pdmesh", "instance": self._name, "component": component}
        return {f"app.kubernetes.io/{key}": value for key, value in names.items()}

    def _object(self, api: str, kind: str, component: str, spec: Json) -> Json:
        metadata = {"name": f"{self._name}-{component}", "labels": self._labels(component)}
        return {"apiVersion": api, "kind": kind, "metadata": metadata, "spec": spec}

    def _service(self, component: str, **ports: int) -> Json:
        listed = [{"name": name, "port": port} for name, port in ports.items()]
        return self._object(
            "v1", "Service", component, {"selector": self._labels(component), "ports": listed}
        )

    def _environment(
        self, role: str, settings: Settings, variables: Mapping[str, str]
    ) -> list[Json]:
        environment: list[Json] = [
            {"name": name, "value": _literal(value)}
            for name, value in {**self._recipe.environment, **variables}.items()
        ]
        required = {variable("cluster_token"), *secret_variables(settings)}
        for name in sorted({*required, *OPTIONAL_SECRETS[role]}):
            source = {"name": self._name, "key": name, "optional": name not in required}
            environment.append({"name": name, "valueFrom": {"secretKeyRef": source}})
        for setting, path in SETTINGS_FROM_POD.items():
            if setting in type(settings).model_fields:
                source = {"fieldPath": path}
                environment.append({"name": variable(setting), "valueFrom": {"fieldRef": source}})
        return environment

    def _container(
        self, role: str, settings: Settings, variables: Mapping[str, str], probes: Json
    ) -> Json:
        settings = with_values(settings, host="0.0.0.0")
        if role != "bootstrap":
            settings = with_values(settings, bootstrap=self._bootstrap)
        container = {
            "name": role,
            "image": self._image,
            "command": ["pdmesh", role],
            "args": list(map(_literal, to_flags(settings))),
            "env": self._environment(role, settings, variables),
            **probes,
        }
        if role in MEMORY_REQUESTS:
            container["resources"] = {"requests": {"memory": MEMORY_REQUESTS[role]}}
        return container

    def _deployment(self, component: str, count: int, pod: Json) -> Json:
        strategy: Json = {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}
        if component == "bootstrap":
            strategy = {"type": "Recreate"}
        spec = _replicated(pod, count, self._labels(component))
        spec |= {"strategy": strategy, "progressDeadlineSeconds": STARTUP_S + SCHEDULING_S}
        return self._object("apps/v1", "Deployment", component, spec)

    def bootstrap(self) -> list[Json]:
        """There is never more than one bootstrap, or workers could join different ones."""
        settings = with_values(self._recipe.bootstrap, port=self._bootstrap_port)
        container = self._container("bootstrap", settings, {}, _grpc_probes(settings))
        return [
            self._service("bootstrap", grpc=self._bootstrap_port),
            self._deployment("bootstrap", 1, _pod(container, drain_s=0)),
        ]

    def gateway(self) -> list[Json]:
        given = self._recipe.gateway
        settings = with_values(
            given, port=given.port or DEFAULT_HTTP_PORT, grpc_port=given.grpc_port or GRPC_PORT
        )
        container = self._container("gateway", settings, {}, _http_probes(settings))
        container["lifecycle"] = {"preStop": {"exec": {"command": ["sleep", str(ENDPOINT_LAG_S)]}}}
        drain_s = settings.drain_timeout_s + ENDPOINT_LAG_S
        return [
            self._service("gateway", http=settings.port, grpc=settings.grpc_port),
            self._deployment("gateway", NUM_GATEWAYS, _pod(container, drain_s)),
        ]

    def workers(self, group: Group) -> list[Json]:
        settings = with_values(group.settings, port=group.settings.port or WORKER_PORT)
        if settings.num_nodes > 1:
            objects = self._spanning_workers(group, settings)
        else:
            objects = [self._deployment(group.name, group.count, self._worker_pod(group, settings))]
        budget = {"maxUnavailable": 1, "selector": {"matchLabels": self._labels(group.name)}}
        return [*objects, self._object("policy/v1", "PodDisruptionBudget", group.name, budget)]

    def _spanning_workers(self, group: Group, settings: WorkerSettings) -> list[Json]:
        """Each node rank has a StatefulSet, and the pods with the same index are one worker.

        So a rollout, which replaces each set's pods from the last to the first, goes worker by
        worker.
        """
        service = self._service(group.name, nodes=settings.dist_init_port)
        service["spec"] |= {"clusterIP": "None", "publishNotReadyAddresses": True}
        name = service["metadata"]["name"]
        objects = [service]
        for node_rank in range(settings.num_nodes):
            own = with_values(settings, nnodes=settings.num_nodes, node_rank=node_rank)
            pod = self._worker_pod(group, own)
            (container,) = pod["containers"]
            index = {"name": "POD_INDEX", "valueFrom": {"fieldRef": {"fieldPath": POD_INDEX}}}
            container["env"].append(index)
            container["args"].append(f"--dist-init-addr={_set_name(name, 0)}-$(POD_INDEX).{name}")
            labels = self._labels(group.name) | {NODE_RANK_LABEL: str(node_rank)}
            spec = _replicated(pod, group.count, labels)
            spec |= {"serviceName": name, "podManagementPolicy": "Parallel"}
            stateful_set = self._object("apps/v1", "StatefulSet", group.name, spec)
            stateful_set["metadata"]["name"] = _set_name(name, node_rank)
            objects.append(stateful_set)
        return objects

    def _worker_pod(self, group: Group, settings: WorkerSettings) -> Json:
        variables = group.environment
        mounts = {"shared-memory": "/dev/shm"}
        # With no size limit, this volume may grow to the pod's memory.
        volumes: list[Json] = [{"name": "shared-memory", "emptyDir": {"medium": "Memory"}}]
        if settings.engine == "vllm":
            variables = {**VLLM_CACHE_VARIABLES, **self._recipe.environment, **variables}
            mounts["vllm-cache"] = VLLM_CACHE
            volumes.append({"name": "vllm-cache", "emptyDir": {}})
        container = self._container(group.role, settings, variables, _grpc_probes(settings))
        container["resources"] = self._worker_resources(settings)
        if self._recipe.resources.rdma_resource:
            container["securityContext"] = RDMA_SECURITY
        container["volumeMounts"] = [
            {"name": name, "mountPath": path} for name, path in mounts.items()
        ]
        pod = _pod(container, settings.drain_timeout_s, volumes=volumes)
        if settings.device != "cpu":
            pod["tolerations"] = [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}]
        return pod

    def _worker_resources(self, settings: WorkerSettings) -> Json:
        resources = self._recipe.resources
        num_ranks = settings.ranks_on_a_node
        is_on_cpu = settings.device == "cpu"
        limits = {} if is_on_cpu else {GPU: num_ranks}
        if resources.rdma_resource:
            limits[resources.rdma_resource] = 1
        default_gb = CPU_RANK_MEMORY_GB if is_on_cpu else GPU_RANK_MEMORY_GB
        memory_gb = num_ranks * (resources.memory_per_rank_gb or default_gb)
        requests = {"cpu": num_ranks * resources.reserved_cpus, "memory": f"{memory_gb}Gi"}
        return {"requests": requests, "limits": limits}

    @property
    def header_comment(self) -> str:
        return (
            "# First make its secret, with any PDMESH_API_KEY, PDMESH_ADMIN_API_KEY and HF_TOKEN:\n"
            f"#   kubectl create secret generic {self._name} "
            '--from-literal=PDMESH_CLUSTER_TOKEN="$(openssl rand -hex 32)"\n'
        )


def _check_interpreters(recipe: Recipe) -> None:
    for group in recipe.groups:
        python = group.settings.engine_python
        if python and interpreter.is_relative(python):
            raise StartupError(
                f"{group.name}'s engine_python is {python}, and a pod doesn't start in this "
                "folder; give its absolute path in the container"
            )
    if not recipe.container and any(group.settings.engine == "vllm" for group in recipe.groups):
        log.warning("the default image has no vLLM; set container, and see deploy/Dockerfile.vllm")


def render(recipe: Recipe) -> str:
    if recipe.benchmark or recipe.evaluation or recipe.profiling:
        log.warning("manifests hold no jobs; for those see `pdmesh bench sweep` and `pdmesh eval`")
    _check_interpreters(recipe)
    recipe = for_cluster(recipe)
    manifests = _Manifests(recipe)
    objects = [*manifests.bootstrap(), *manifests.gateway()]
    for group in started_groups(recipe):
        objects += manifests.workers(group)
    return manifests.header_comment + yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False)
