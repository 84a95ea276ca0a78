"""Prints the release's settings: each one's default and names, and values that it accepts.

It runs only on the release, so its imports are the release's and must not follow a rename.
"""

import json

from pydantic import SecretStr

import pdmesh
from pdmesh.cli.jobs import EvalFlags, SweepFlags
from pdmesh.config.settings import ROLES, flag, variable
from pdmesh.config.sources import choices, resolve, spellings
from pdmesh.errors import StartupError

COMMANDS = ROLES | {"bench sweep": SweepFlags, "eval": EvalFlags}
# A setting that has no list of choices is tried with each of these.
SAMPLES = ["0", "1", "16", "0.5", "2000-2100", "127.0.0.1:1", '{"a": 1}', "1x4", "true", "false"]
# Some settings are valid only beside another. The first of these that suits is used.
COMPANIONS = [{}, {"speculative_algorithm": "ngram"}, {"task": "gsm8k"}, {"task": "longbench_v2"}]


def plain(value):
    return value.get_secret_value() if isinstance(value, SecretStr) else value


def accepted_values(kind, name):
    for text in choices(kind.model_fields[name]) or SAMPLES:
        for companions in COMPANIONS:
            try:
                settings = resolve(kind, companions | {name: text}, {})
            except StartupError:
                continue
            yield {"text": text, "companions": companions, "value": plain(getattr(settings, name))}
            break


def describe_setting(kind, name):
    field = kind.model_fields[name]
    return {
        "default": "required" if field.is_required() else field.default,
        "keys": spellings(name),
        "flags": list(map(flag, spellings(name))),
        "variables": list(map(variable, spellings(name))),
        "accepted": list(accepted_values(kind, name)),
    }


description = {}
for command, kind in COMMANDS.items():
    description[command] = {name: describe_setting(kind, name) for name in kind.model_fields}
print(pdmesh.__file__)
print(json.dumps(description))
