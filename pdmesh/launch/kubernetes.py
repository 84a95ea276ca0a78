"""A recipe's mesh as Kubernetes manifests."""

import logging
import math
import re
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import yaml

from pdmesh.config.settings import DEFAULT_BOOTSTRAP_PORT, DEFAULT_HTTP_PORT, Settings, variable
from pdmesh.config.sources import secret_variables, to_flags
from pdmesh.launch.plan import changed, for_cluster, started_groups
from pdmesh.recipes.recipe import Group, Recipe

log = logging.getLogger(__name__)

Json = dict[str, Any]

GRPC_PORT, WORKER_PORT = 8001, 8100
STARTUP_S = 3600
ENDPOINT_LAG_S = 5
"""A Service goes on sending to a pod for a moment after it begins to stop."""
GRACE_MARGIN_S = 10
OPTIONAL_SECRETS = {
    "gateway": ["PDMESH_API_KEY", "PDMESH_ADMIN_API_KEY", "HF_TOKEN"],
    "bootstrap": [],
}


def _literal(text: str) -> str:
    """Kubernetes would expand $(NAME) in arguments and variables."""
    return text.replace("$", "$$")


class _Manifests:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        stem = re.sub("[^a-z0-9]+", "-", recipe.name.lower()).strip("-")[:30].rstrip("-")
        self._name = stem if stem[:1].isalpha() else f"mesh-{stem}"[:30].rstrip("-")
        self._image = recipe.container or f"pdmesh:{version('pdmesh')}"
        self._bootstrap_port = recipe.bootstrap.port or DEFAULT_BOOTSTRAP_PORT
        self._bootstrap = f"{self._name}-bootstrap:{self._bootstrap_port}"

    def _labels(self, part: str) -> Json:
        names = {"name": "pdmesh", "instance": self._name, "component": part}
        return {f"app.kubernetes.io/{key}": value for key, value in names.items()}

    def _object(self, api: str, kind: str, part: str, spec: Json) -> Json:
        metadata = {"name": f"{self._name}-{part}", "labels": self._labels(part)}
        return {"apiVersion": api, "kind": kind, "metadata": metadata, "spec": spec}

    def _service(self, part: str, **ports: int) -> Json:
        listed = [{"name": name, "port": port} for name, port in ports.items()]
        return self._object(
            "v1", "Service", part, {"selector": self._labels(part), "ports": listed}
        )

    def _container(self, role: str, settings: Settings, variables: Mapping[str, str]) -> Json:
        needed = {variable("cluster_token"), *secret_variables(settings)}
        environment: list[Json] = [
            {"name": name, "value": _literal(value)}
            for name, value in {**self._recipe.environment, **variables}.items()
        ]
        for name in sorted({*needed, *OPTIONAL_SECRETS.get(role, ["HF_TOKEN"])}):
            source = {"name": self._name, "key": name, "optional": name not in needed}
            environment.append({"name": name, "valueFrom": {"secretKeyRef": source}})
        if role != "bootstrap":
            own = {"advertise_host": "status.podIP", "worker_id": "metadata.name"}
            environment += [
                {"name": variable(name), "valueFrom": {"fieldRef": {"fieldPath": path}}}
                for name, path in own.items()
                if name in type(settings).model_fields
            ]
            settings = changed(settings, bootstrap=self._bootstrap)
        # The kubelet's gRPC probe can't show a certificate.
        health = {"tcpSocket" if settings.cluster_tls_ca else "grpc": {"port": settings.port}}
        return {
            "name": role,
            "image": self._image,
            "command": ["pdmesh", role],
            "args": list(map(_literal, to_flags(changed(settings, host="0.0.0.0")))),
            "env": environment,
            "startupProbe": {**health, "periodSeconds": 5, "failureThreshold": STARTUP_S // 5},
            "readinessProbe": {**health, "periodSeconds": 2, "timeoutSeconds": 2},
            "livenessProbe": {"tcpSocket": {"port": settings.port}, "periodSeconds": 10},
        }

    def _deployment(
        self, part: str, count: int, container: Json, drain_s: float, **pod: object
    ) -> Json:
        spec = {
            "enableServiceLinks": False,  # Their variables could be taken for settings.
            "terminationGracePeriodSeconds": math.ceil(drain_s) + GRACE_MARGIN_S,
            "containers": [container],
            **pod,
        }
        rollout = {"maxSurge": 1, "maxUnavailable": 0}
        return self._object(
            "apps/v1",
            "Deployment",
            part,
            {
                "replicas": count,
                "selector": {"matchLabels": self._labels(part)},
                "strategy": {"type": "Recreate"}
                if part == "bootstrap"
                else {"rollingUpdate": rollout},
                "template": {"metadata": {"labels": self._labels(part)}, "spec": spec},
            },
        )

    def bootstrap(self) -> list[Json]:
        """There is never more than one, or workers could join different ones."""
        container = self._container(
            "bootstrap", changed(self._recipe.bootstrap, port=self._bootstrap_port), {}
        )
        return [
            self._service("bootstrap", grpc=self._bootstrap_port),
            self._deployment("bootstrap", 1, container, 0),
        ]

    def gateway(self) -> list[Json]:
        own = self._recipe.gateway
        own = changed(own, port=own.port or DEFAULT_HTTP_PORT, grpc_port=own.grpc_port or GRPC_PORT)
        container = self._container("gateway", own, {})
        for probe, path in (
            ("startup", "/health"),
            ("readiness", "/ready"),
            ("liveness", "/health"),
        ):
            timing = {
                k: v for k, v in container[f"{probe}Probe"].items() if not isinstance(v, dict)
            }
            request = {
                "path": path,
                "port": own.port,
                "scheme": "HTTPS" if own.tls_cert else "HTTP",
            }
            container[f"{probe}Probe"] = {"httpGet": request, "timeoutSeconds": 5, **timing}
        container["lifecycle"] = {"preStop": {"exec": {"command": ["sleep", str(ENDPOINT_LAG_S)]}}}
        return [
            self._service("gateway", http=own.port, grpc=own.grpc_port),
            self._deployment("gateway", 2, container, own.drain_timeout_s + ENDPOINT_LAG_S),
        ]

    def workers(self, group: Group) -> list[Json]:
        resources, own = (
            self._recipe.resources,
            changed(group.settings, port=group.settings.port or WORKER_PORT),
        )
        container = self._container(group.role, own, group.environment)
        limits = {"nvidia.com/gpu": own.num_ranks} if own.device != "cpu" else {}
        if resources.rdma_resource:
            limits[resources.rdma_resource] = 1
            container["securityContext"] = {"capabilities": {"add": ["IPC_LOCK"]}}
        container["resources"] = {
            "requests": {"cpu": own.num_ranks * resources.reserved_cpus},
            "limits": limits,
        }
        container["volumeMounts"] = [{"name": "shared-memory", "mountPath": "/dev/shm"}]
        volumes = [{"name": "shared-memory", "emptyDir": {"medium": "Memory"}}]
        budget = {"maxUnavailable": 1, "selector": {"matchLabels": self._labels(group.name)}}
        return [
            self._deployment(
                group.name, group.count, container, own.drain_timeout_s, volumes=volumes
            ),
            self._object("policy/v1", "PodDisruptionBudget", group.name, budget),
        ]

    @property
    def head(self) -> str:
        return (
            "# First make its secret, with any PDMESH_API_KEY, PDMESH_ADMIN_API_KEY and HF_TOKEN:\n"
            f"#   kubectl create secret generic {self._name} "
            '--from-literal=PDMESH_CLUSTER_TOKEN="$(openssl rand -hex 32)"\n'
        )


def render(recipe: Recipe) -> str:
    if recipe.benchmark or recipe.evaluation or recipe.profiling:
        log.warning("manifests hold no jobs; for those see `pdmesh bench sweep` and `pdmesh eval`")
    recipe = for_cluster(recipe)
    manifests = _Manifests(recipe)
    objects = [*manifests.bootstrap(), *manifests.gateway()]
    objects += [each for group in started_groups(recipe) for each in manifests.workers(group)]
    return manifests.head + yaml.safe_dump_all(objects, sort_keys=False)
