"""Turns a client's JSON Schema into a rule that llguidance can enforce."""

import json

from ..request import Json

# With free white space, a weak model can fill its answer with nothing else.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Json, is_strict: bool, field: str) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": SPACING}, ensure_ascii=False)
