"""Prints every command, flag and argument of `pdmesh`, as flat JSON. It runs on both versions."""

import json

import typer.main

import pdmesh
from pdmesh.cli.main import app


def describe_parameter(name, parameter):
    yield f"{name}: default", parameter.default
    yield f"{name}: number of values", parameter.nargs
    yield f"{name}: range", [parameter.min, parameter.max]
    if parameter.multiple:
        yield f"{name}: may be repeated", True
    if parameter.envvar:
        yield f"{name}: variable", parameter.envvar
    for choice in parameter.type_descriptor.choices or ():
        yield f"{name}: choice {choice}", True


def describe_command(name, command):
    yield f"{name}: number of required values", sum(each.required for each in command.params)
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for position, argument in enumerate(arguments):
        yield from describe_parameter(f"{name} argument {position}", argument)
    options = [each for each in command.params if each.param_type_name == "option"]
    for option in options:
        for flag in option.opts + option.secondary_opts:
            yield from describe_parameter(f"{name} {flag}", option)
            yield f"{name} {flag}: is a switch", option.is_flag
            yield f"{name} {flag}: default in its help", option.show_default
    for subname, subcommand in getattr(command, "commands", {}).items():
        yield from describe_command(f"{name} {subname}", subcommand)


print(pdmesh.__file__)
print(json.dumps(dict(describe_command("pdmesh", typer.main.get_command(app))), default=str))
