"""Prints the JSON Schema of a recipe, docs/recipe.schema.json, for editors."""

import json
from typing import Any

from pydantic import BaseModel

from pdmesh.config.fields import choice_aliases, description
from pdmesh.config.model_list import MODEL_OPTIONS
from pdmesh.config.names import canonical, spellings
from pdmesh.config.settings import (
    BootstrapSettings,
    DecodeSettings,
    GatewaySettings,
    PrefillSettings,
)
from pdmesh.recipes.build import SET_BY_LAUNCHER, TEXT_KEYS
from pdmesh.recipes.recipe import VERSION
from pdmesh.recipes.sections import SECTIONS, GroupKeys, Steps

Json = dict[str, Any]
SCALAR = {"type": ["string", "number", "boolean", "null"]}
# This matches a quoted number or boolean, several numbers in one text, or a variable.
SPELLED = {"type": "string", "pattern": r"^([-+.,\dxe ]+|true|false|inf)$|\$\{"}
ENVIRONMENT = {"type": "object", "additionalProperties": SCALAR}


def _ref(name: str) -> Json:
    return {"$ref": f"#/$defs/{name}"}


def _object(properties: Json) -> Json:
    anchors = {"patternProperties": {"^x[-_]": {}}, "additionalProperties": False}
    return {"type": "object", "properties": properties, **anchors}


def _groups(name: str) -> Json:
    return {"anyOf": [_ref(name), {"type": "array", "items": _ref(name)}, {"type": "null"}]}


def _alternatives(field_schema: Json) -> list[Json]:
    """Returns the forms that a value may have in YAML, from pydantic's schema of its field."""
    annotations = ("title", "description", "default")
    bare = {key: value for key, value in field_schema.items() if key not in annotations}
    alternatives = list(bare.get("anyOf", [bare]))
    if "items" in bare:
        alternatives.append({"type": "number"})
    is_free_text = any(each.get("type") == "string" and "enum" not in each for each in alternatives)
    return [SCALAR] if is_free_text else alternatives


def _properties(kind: type[BaseModel], definitions: Json) -> Json:
    """Adds each value to `definitions` once, and refers to it under every spelling of its key."""
    properties: Json = {}
    for name, field_schema in kind.model_json_schema()["properties"].items():
        if name in SET_BY_LAUNCHER:
            continue
        value = {
            "description": description(kind.model_fields[name]),
            "anyOf": [*_alternatives(field_schema), _ref("spelled")],
        }
        if aliases := choice_aliases(kind.model_fields[name]):
            value["anyOf"] = [*value["anyOf"], {"enum": aliases}]
        if name == "engine_args":
            value["anyOf"] = [{"type": ["string", "array", "object", "null"]}]
        key = name if definitions.get(name, value) == value else f"{kind.__name__}.{name}"
        definitions[key] = value
        for spelling in spellings(name):
            properties |= dict.fromkeys([spelling, spelling.replace("_", "-")], _ref(key))
    return properties


def _definitions() -> Json:
    definitions: Json = {"spelled": {"anyOf": [SPELLED, {"type": "null"}]}}
    definitions["Steps"] = _object(_properties(Steps, definitions))
    prefill = _properties(PrefillSettings, definitions)
    decode = _properties(DecodeSettings, definitions)
    group = _properties(GroupKeys, definitions) | {"environment": ENVIRONMENT}
    gateway = _properties(GatewaySettings, definitions)
    group |= {key: value for key, value in gateway.items() if canonical(key) in MODEL_OPTIONS}
    definitions |= {"Prefill": _object(group | prefill), "Decode": _object(group | decode)}
    sections: dict[str, type[BaseModel]] = {
        **SECTIONS,
        "gateway": GatewaySettings,
        "bootstrap": BootstrapSettings,
    }
    properties: Json = {
        **dict.fromkeys(TEXT_KEYS, SCALAR),
        "version": {"enum": [VERSION, str(VERSION)]},
        "environment": ENVIRONMENT,
        "workers": _object(prefill | decode),
        "prefill": _groups("Prefill"),
        "decode": _groups("Decode"),
        "aggregated": _groups("Decode"),
        **{name: _object(_properties(kind, definitions)) for name, kind in sections.items()},
        "sweep": {"type": "object"},
        "overrides": {
            "type": "object",
            "additionalProperties": {"anyOf": [_ref("Recipe"), {"type": "null"}]},
        },
    }
    for name in (*sections, "workers"):
        properties[name]["type"] = ["object", "null"]
    definitions["Recipe"] = _object(properties)
    return definitions


def render() -> str:
    """Writes one definition on each line, so that a change to a setting makes a small diff."""
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "A pdmesh recipe"}
    head |= _ref("Recipe")
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in _definitions().items()]
    body = ",\n".join(lines)
    return f'{json.dumps(head)[:-1]}, "required": ["version"], "$defs": {{\n{body}\n}}}}\n'


if __name__ == "__main__":
    print(render(), end="")
