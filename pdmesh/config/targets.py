"""Which processes a setting goes to, when it is given without a role."""

from pdmesh.config.names import canonical, canonical_value
from pdmesh.config.settings import ROLES
from pdmesh.errors import StartupError

OVERRIDE_TARGETS = {role: [role] for role in ROLES} | {"workers": ["prefill", "decode"]}

PER_ROLE = ("host", "port", "advertise_host", "worker_id", "max_queued_requests", "drain_timeout_s")
"""One value can't serve all the roles that have one of these, or would mean different things."""


def _roles_with(setting: str) -> list[str]:
    return [role for role, kind in ROLES.items() if setting in kind.model_fields]


def targets_of(setting: str) -> list[str]:
    """Returns the roles that have a setting, with `workers` for both prefill and decode."""
    roles = _roles_with(setting)
    workers = OVERRIDE_TARGETS["workers"]
    if set(workers) <= set(roles):
        return [*(role for role in roles if role not in workers), "workers"]
    return roles


def with_roles(key: str, value: str) -> list[str]:
    """Returns a `ROLE.KEY=VALUE` override for each role that has the setting, if any has."""
    setting = canonical(key)
    roles = _roles_with(setting)
    if setting in PER_ROLE:
        paths = " or ".join(f"--set {role}.{setting}=VALUE" for role in roles)
        raise StartupError(f"each role has its own {setting}; use {paths}")
    # `workers` also reaches a recipe's groups, whichever roles it has.
    targets = ["workers" if role in OVERRIDE_TARGETS["workers"] else role for role in roles]
    return [
        f"{target}.{setting}={canonical_value(key, value)}" for target in dict.fromkeys(targets)
    ]
