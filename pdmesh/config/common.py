"""The settings that several kinds of process share, and the bootstrap's."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from pdmesh.config.topics import Topic
from pdmesh.config.values import Address, JsonObject, Port, Seconds, Secret, Text, parse_object

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_BOOTSTRAP_PORT = 8998

SECRETS = ("cluster_token", "api_key", "admin_api_key")
"""These settings are never printed, and never put on a command line."""


class ClusterSettings(BaseModel):
    """The credentials that admit a process to the mesh."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    cluster_token: Annotated[Secret | None, Topic.SECURITY] = None
    """Every call between the mesh's processes must carry this secret. `up` makes one if none is
    given."""
    cluster_tls_cert: Annotated[Text | None, Topic.SECURITY] = None
    """This PEM file holds the process's certificate, for mutual TLS within the mesh."""
    cluster_tls_key: Annotated[Text | None, Topic.SECURITY] = None
    """This PEM file holds the key of `cluster_tls_cert`."""
    cluster_tls_ca: Annotated[Text | None, Topic.SECURITY] = None
    """This PEM file holds the authority that signs the mesh's certificates, and signs no others."""
    cluster_tls_name: Annotated[Text, Topic.SECURITY] = "pdmesh"
    """Every certificate of the mesh carries this DNS name, in place of its host's name."""


class Settings(ClusterSettings):
    """The settings that every process has."""

    host: Annotated[Text, Topic.NETWORK] = "127.0.0.1"
    """The process listens on this address."""
    port: Annotated[Port, Topic.NETWORK] = 0
    """The worker's gRPC server listens on this port. 0 picks a free one."""
    log_level: Annotated[Literal["debug", "info", "warning", "error"], Topic.LOGS] = "info"
    """Messages below this level are not logged."""
    log_format: Annotated[Literal["text", "json"], Topic.LOGS] = "text"
    """With `json`, each line of the log is one JSON object."""


class BootstrapSettings(Settings):
    """Keeps the list of live workers."""

    port: Annotated[Port, Topic.NETWORK] = DEFAULT_BOOTSTRAP_PORT
    """The bootstrap listens on this port. 0 picks a free one."""
    lease_s: Annotated[Seconds, Topic.FAILURES] = 10.0
    """The bootstrap drops a worker that is silent for this long. Workers renew their leases twice
    in that time."""


class ServingSettings(Settings):
    """The settings that the gateway and the workers share."""

    bootstrap: Annotated[Address, Topic.NETWORK] = f"127.0.0.1:{DEFAULT_BOOTSTRAP_PORT}"
    """The process finds the bootstrap service at this HOST:PORT."""
    model: Annotated[Text, Topic.MODEL] = DEFAULT_MODEL
    """The model is loaded from this Hugging Face name, or from this folder."""
    model_revision: Annotated[Text | None, Topic.MODEL] = None
    """The model is taken from this branch, tag or commit on the hub. The default is `main`. A
    branch that is already in the cache is not updated."""
    served_model_name: Annotated[Text | None, Topic.MODEL] = None
    """Clients ask for the model by this name, and only workers with the same name pair. By default
    it is `model`, as given."""
    json_model_override_args: Annotated[JsonObject | None, Topic.MODEL] = None
    """The keys of this JSON object replace those of the model's config.json."""
    advertise_host: Annotated[Text | None, Topic.NETWORK] = None
    """Other processes dial this address. By default it is `host`, or, if `host` is a wildcard, the
    address that faces the bootstrap."""
    heartbeat_s: Annotated[float, Field(ge=1, allow_inf_nan=False), Topic.FAILURES] = 1.0
    """A gateway pings each worker, and a decode worker each of its prefill workers, at least this
    often. gRPC allows no less than 1."""
    heartbeat_timeout_s: Annotated[Seconds, Topic.FAILURES] = 0.75
    """A gateway or decode worker stops using a worker whose ping goes unanswered for this long,
    until that worker answers."""

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model

    @property
    def model_overrides(self) -> dict[str, Any]:
        return parse_object(self.json_model_override_args or "{}")
