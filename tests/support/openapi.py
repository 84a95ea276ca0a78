"""Validates replies against OpenAI's OpenAPI document."""

import json

import jsonschema

from tests.support.shared import shared_data


def openai_components():
    document = json.loads((shared_data("openai") / "openapi.json").read_text())
    return _with_nulls(document["components"])


def validate(components, name, reply):
    schema = {"$ref": f"#/components/schemas/{name}", "components": components}
    jsonschema.Draft202012Validator(schema).validate(reply)


def _with_nulls(schema):
    """Rewrites OpenAPI 3.0's `nullable`, which OpenAI's 3.1 document still has, as JSON Schema."""
    if isinstance(schema, list):
        return list(map(_with_nulls, schema))
    if not isinstance(schema, dict):
        return schema
    rest = {key: _with_nulls(value) for key, value in schema.items() if key != "nullable"}
    return {"anyOf": [rest, {"type": "null"}]} if schema.get("nullable") is True else rest
