"""The settings that each process of a run really had, for result.json."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from pdmesh.bench.masking import SecretMask
from pdmesh.checkpoint.files import config_at_hand
from pdmesh.client.gateway import Json
from pdmesh.config.settings import ServingSettings, Settings, WorkerSettings
from pdmesh.config.sources import resolve, secret_variables
from pdmesh.config.values import split_address
from pdmesh.launch.plan import LaunchPlan
from pdmesh.launch.supervisor import RunningMesh

REPORTED_SETTINGS = ("context_length", "num_threads", "page_size", "kv_layout", "kv_cache_dtype")
"""`/mesh` has these under their own names, for any engine."""


class LaunchRecord:
    def __init__(self, plan: LaunchPlan) -> None:
        self._plan = plan
        shared = plan.environments.get(None, {})
        processes: dict[str, tuple[Settings, Mapping[str, str]]] = {
            "bootstrap": (plan.bootstrap, shared),
            "gateway": (plan.gateway, shared),
        }
        for worker in plan.workers:
            processes[str(worker.worker_id)] = (worker, plan.environments.get(worker.worker_id, {}))
        self._values = {name: _at_start(*process) for name, process in processes.items()}
        self.mask = SecretMask()
        self.mask.learn(os.environ)
        for name, (settings, environment) in processes.items():
            self.mask.learn(environment)
            self.mask.learn(secret_variables(settings))
            self.mask.learn_flags(self._values[name].get("engine_args"))

    def as_json(self) -> Json:
        return {name: self.mask.settings(values) for name, values in self._values.items()}

    def add_running(self, mesh: RunningMesh, reports: Sequence[Json]) -> None:
        """Adds what only the ready mesh can tell. `reports` are the workers of `/mesh`."""
        self._values["bootstrap"]["port"] = split_address(mesh.bootstrap_address)[1]
        grpc_host, grpc_port = split_address(mesh.grpc_address)
        self._values["gateway"] |= {
            "bootstrap": mesh.bootstrap_address,
            "advertise_host": grpc_host,
            "port": urlsplit(mesh.gateway.url).port,
            "grpc_port": grpc_port,
        }
        by_id = {report["id"]: report for report in reports}
        for worker in self._plan.workers:
            values = self._values[str(worker.worker_id)]
            values["bootstrap"] = mesh.bootstrap_address
            if report := by_id.get(worker.worker_id):
                values |= _reported(worker, report) | {"transport": _transport(report, reports)}


def _at_start(planned: Settings, environment: Mapping[str, str]) -> Json:
    """Resolves the settings as the process does, so `PDMESH_` variables of the recipe count."""
    environ = {**os.environ, **environment}
    settings = resolve(type(planned), planned.model_dump(exclude_unset=True), environ)
    values = {**json.loads(settings.model_dump_json()), "environment": dict(environment)}
    if isinstance(settings, ServingSettings):
        values["bootstrap"] = None  # The default would be wrong, and no port is chosen yet.
        if not values.get("models"):
            values |= {
                "served_model_name": settings.model_name,
                "model_revision": _commit(settings),
            }
    return values


def _commit(settings: ServingSettings) -> str | None:
    """A branch moves, so the record has its commit, after which the hub's cache names a folder."""
    if Path(settings.model).expanduser().is_dir():
        return None
    snapshot = config_at_hand(settings.model, settings.model_revision)
    return snapshot.name if snapshot else settings.model_revision


def _reported(worker: WorkerSettings, report: Json) -> Json:
    host, port = split_address(report["address"])
    copies = 1 if worker.enable_dp_attention else report["num_replicas"]
    return {
        "advertise_host": host,
        "port": port,
        "max_running_requests": report["max_running_requests"] // copies,
        **{name: report[name] for name in REPORTED_SETTINGS},
        **report.get("resolved_settings", {}),
    }


def _transport(report: Json, reports: Sequence[Json]) -> str:
    """Returns what the worker's pairs agreed on, or else its own first choice."""
    agreed = {
        pairing["transport"]
        for decode in reports
        for pairing in decode["pairings"]
        if pairing["transport"] and report["id"] in (decode["id"], pairing["prefill"])
    }
    return ",".join(sorted(agreed or report["transports"][:1]))
