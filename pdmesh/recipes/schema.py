"""Prints the JSON Schema of a recipe, docs/recipe.schema.json, for editors."""

import json
from typing import Any

from pydantic import BaseModel

from pdmesh.config.settings import (
    BootstrapSettings,
    DecodeSettings,
    GatewaySettings,
    PrefillSettings,
)
from pdmesh.config.sources import description, spellings
from pdmesh.recipes.build import LAUNCHERS_OWN, TEXTS
from pdmesh.recipes.recipe import VERSION
from pdmesh.recipes.sections import SECTIONS, GroupKeys, Steps

Json = dict[str, Any]
SCALAR = {"type": ["string", "number", "boolean", "null"]}
# A quoted number or switch, several numbers in one text, or a variable.
SPELLED = {"type": "string", "pattern": r"^([-+.,\dxe ]+|true|false|inf)$|\$\{"}
ENVIRONMENT = {"type": "object", "additionalProperties": SCALAR}


def _ref(name: str) -> Json:
    return {"$ref": f"#/$defs/{name}"}


def _object(properties: Json) -> Json:
    anchors = {"patternProperties": {"^x[-_]": {}}, "additionalProperties": False}
    return {"type": "object", "properties": properties, **anchors}


def _properties(kind: type[BaseModel], definitions: Json) -> Json:
    """Each value is defined once, and named under every spelling of its key."""
    properties: Json = {}
    for name, own in kind.model_json_schema()["properties"].items():
        if name in LAUNCHERS_OWN:
            continue
        own = {k: v for k, v in own.items() if k not in ("title", "description", "default")}
        options = [*own.get("anyOf", [own]), *([{"type": "number"}] if "items" in own else [])]
        if any(o.get("type") == "string" and "enum" not in o for o in options):
            options = [SCALAR]
        value = {
            "description": description(kind.model_fields[name]),
            "anyOf": [*options, _ref("spelled")],
        }
        key = name if definitions.get(name, value) == value else f"{kind.__name__}.{name}"
        definitions[key] = value
        for spelling in spellings(name):
            properties |= dict.fromkeys([spelling, spelling.replace("_", "-")], _ref(key))
    return properties


def render() -> str:
    definitions: Json = {"spelled": {"anyOf": [SPELLED, {"type": "null"}]}}
    definitions["Steps"] = _object(_properties(Steps, definitions))
    prefill, decode = (_properties(kind, definitions) for kind in (PrefillSettings, DecodeSettings))
    own = _properties(GroupKeys, definitions) | {"environment": ENVIRONMENT}
    definitions |= {"Prefill": _object(own | prefill), "Decode": _object(own | decode)}

    def groups(name: str) -> Json:
        return {"anyOf": [_ref(name), {"type": "array", "items": _ref(name)}, {"type": "null"}]}

    sections: dict[str, type[BaseModel]] = {
        **SECTIONS,
        "gateway": GatewaySettings,
        "bootstrap": BootstrapSettings,
    }
    properties: Json = {
        **dict.fromkeys(TEXTS, SCALAR),
        "version": {"enum": [VERSION, str(VERSION)]},
        "environment": ENVIRONMENT,
        "workers": _object(prefill | decode),
        "prefill": groups("Prefill"),
        "decode": groups("Decode"),
        "aggregated": groups("Decode"),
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
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "A pdmesh recipe"}
    head |= _ref("Recipe")
    lines = ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in definitions.items())
    return f'{json.dumps(head)[:-1]}, "required": ["version"], "$defs": {{\n{lines}\n}}}}\n'


if __name__ == "__main__":
    print(render(), end="")
