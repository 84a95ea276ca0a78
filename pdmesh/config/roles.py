"""Carries a worker's settings from one role to the other."""

import json

from pydantic import ValidationError

from pdmesh.config.no_effect import UNUSED_BY_PREFILL
from pdmesh.config.settings import DecodeSettings, PrefillSettings, WorkerSettings
from pdmesh.config.values import parse_object

WORKER_ROLES: dict[str, type[WorkerSettings]] = {
    "prefill": PrefillSettings,
    "decode": DecodeSettings,
}
_SHARED = WorkerSettings.model_fields.keys() - UNUSED_BY_PREFILL.keys()
_ONLY_FOR_ROLE = {
    "prefill": PrefillSettings.model_fields.keys() - WorkerSettings.model_fields.keys(),
    "decode": DecodeSettings.model_fields.keys() - _SHARED,
}


def role_of(worker: WorkerSettings) -> str:
    return "prefill" if isinstance(worker, PrefillSettings) else "decode"


def other_role(role: str) -> str:
    return "decode" if role == "prefill" else "prefill"


def role_settings_of(worker: WorkerSettings) -> str:
    """Returns, as a JSON object, the given settings that only the worker's own role uses."""
    own = worker.model_dump(include=_ONLY_FOR_ROLE[role_of(worker)], exclude_unset=True)
    return json.dumps(own, sort_keys=True)


def with_role(worker: WorkerSettings, role: str, role_settings: str) -> WorkerSettings:
    """Returns the worker's settings for that role, or raises ValueError.

    `role_settings` may come from a later release, so names that are unknown here are left out.
    """
    names = _ONLY_FOR_ROLE[role]
    kept = worker.model_dump(include=_SHARED | names, exclude_unset=True)
    taken = parse_object(role_settings or "{}")
    try:
        return WORKER_ROLES[role].model_validate(
            kept | {name: value for name, value in taken.items() if name in names}
        )
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ")
        raise ValueError(f"{problem['loc'][0]} is {problem['input']!r}: {reason}") from None
