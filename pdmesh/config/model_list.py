"""The value of the gateway's `models`: each model's own settings, kept as one JSON text."""

import json
from typing import Annotated

from pydantic import BeforeValidator

from pdmesh.config.names import canonical

MODEL_IDENTITY = ("model", "model_revision", "served_model_name", "json_model_override_args")
"""These settings say which model is meant. That model's workers have them too."""
MODEL_OPTIONS = (
    "tool_call_parser",
    "reasoning_parser",
    "chat_template",
    "sampling_defaults",
    "local_prefill",
    "routing_policy",
)
"""A recipe's groups may give their model its own value of these settings of the gateway."""
ENTRY_KEYS = (
    *MODEL_IDENTITY,
    *MODEL_OPTIONS,
    "max_queued_requests",
    "expect_prefill",
    "expect_decode",
)


def _entry(given: object) -> dict[str, object]:
    if isinstance(given, str):
        return {"model": given}
    if not isinstance(given, dict):
        raise ValueError("expected a name or an object for each model")
    entry = {canonical(key): value for key, value in given.items()}
    if unknown := entry.keys() - set(ENTRY_KEYS):
        raise ValueError(f"a model has no {min(unknown)} of its own, only {', '.join(ENTRY_KEYS)}")
    if "model" not in entry:
        raise ValueError("each object needs the key `model`")
    if isinstance(overrides := entry.get("json_model_override_args"), dict):
        entry["json_model_override_args"] = json.dumps(overrides)
    return entry


def _to_json(value: object) -> str:
    if isinstance(value, str):
        is_json = value.lstrip().startswith(("[", "{"))
        value = json.loads(value) if is_json else [name.strip() for name in value.split(",")]
    if not (isinstance(value, list) and value):
        raise ValueError("expected names with commas between them, or a JSON list of models")
    return json.dumps(list(map(_entry, value)))


ModelList = Annotated[str, BeforeValidator(_to_json)]
