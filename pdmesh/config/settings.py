"""Each role's settings, gathered for the rest of the project to import.

A setting is declared once, with its topic, in common.py, gateway.py or worker.py. Its flag, its
variable, its `--set` key and its entry in the reference all follow from that declaration.
"""

from pdmesh.config.common import (
    DEFAULT_BOOTSTRAP_PORT,
    DEFAULT_MODEL,
    SECRETS,
    BootstrapSettings,
    ClusterSettings,
    ServingSettings,
    Settings,
)
from pdmesh.config.gateway import DEFAULT_HTTP_PORT, GatewaySettings
from pdmesh.config.names import flag, variable
from pdmesh.config.worker import DecodeSettings, PrefillSettings, WorkerSettings

__all__ = [
    "DEFAULT_BOOTSTRAP_PORT",
    "DEFAULT_HTTP_PORT",
    "DEFAULT_MODEL",
    "ROLES",
    "SECRETS",
    "SETTING_NAMES",
    "BootstrapSettings",
    "ClusterSettings",
    "DecodeSettings",
    "GatewaySettings",
    "PrefillSettings",
    "ServingSettings",
    "Settings",
    "WorkerSettings",
    "flag",
    "variable",
]

ROLES: dict[str, type[Settings]] = {
    "bootstrap": BootstrapSettings,
    "gateway": GatewaySettings,
    "prefill": PrefillSettings,
    "decode": DecodeSettings,
}
SETTING_NAMES = frozenset(name for kind in ROLES.values() for name in kind.model_fields)
