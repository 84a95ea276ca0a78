"""Prints pdmesh.client's exports and their signatures, as flat JSON. It runs on both versions."""

import inspect
import json
import typing

from google.protobuf.message import Message

import pdmesh.client

PROTOCOL_METHODS = {"__init__", "__enter__", "__exit__", "__iter__", "__next__"}
PROTOCOL_METHODS |= {"__aenter__", "__aexit__", "__aiter__", "__anext__"}


def describe_function(name, function):
    required = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{name}: takes {parameter.kind.description}", True
            continue
        key = f"{name}({parameter.name})"
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{key}: position", position
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        else:
            yield f"{key}: default", repr(parameter.default)
    yield f"{name}: required", required
    yield f"{name}: is a coroutine", inspect.iscoroutinefunction(function)


def describe_class(name, kind):
    for base in kind.__mro__:
        if base.__module__ == "builtins" or base.__name__ in pdmesh.client.__all__:
            yield f"{name}: is a {base.__name__}", True
    for member_name, member in inspect.getmembers(kind):
        if member_name.startswith("_") and member_name not in PROTOCOL_METHODS:
            continue
        yield f"{name}.{member_name}", True
        if inspect.isfunction(member):
            yield from describe_function(f"{name}.{member_name}", member)


def describe_export(name, export):
    yield name, True
    if typing.is_typeddict(export):
        yield f"{name}: required", sorted(export.__required_keys__)
        for key in export.__annotations__:
            yield f"{name}[{key}]", True
    elif inspect.isclass(export) and issubclass(export, Message):
        yield f"{name}: message", export.DESCRIPTOR.full_name  # `buf breaking` guards its fields.
    elif inspect.isclass(export):
        yield from describe_class(name, export)


description = {}
for name in pdmesh.client.__all__:
    description.update(describe_export(name, getattr(pdmesh.client, name)))
print(pdmesh.__file__)
print(json.dumps(description))
