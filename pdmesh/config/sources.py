"""Builds settings from flags, `PDMESH_` variables and `ROLE.KEY=VALUE` overrides."""

import argparse
import difflib
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NoReturn, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from pdmesh.config.settings import (
    ALIASES,
    ROLES,
    SECRETS,
    ClusterSettings,
    Settings,
    flag,
    variable,
)
from pdmesh.errors import StartupError

S = TypeVar("S", bound=BaseModel)


def choices(field: FieldInfo) -> tuple[str, ...]:
    if field.annotation is bool:
        return "true", "false"
    is_choice = typing.get_origin(field.annotation) is Literal
    return typing.get_args(field.annotation) if is_choice else ()


def description(field: FieldInfo) -> str:
    return " ".join((field.description or "").split())


def spellings(name: str) -> list[str]:
    return [name, *(alias for alias, target in ALIASES.items() if target == name)]


def _variables(kind: type[BaseModel], environ: Mapping[str, str]) -> dict[str, str]:
    """By setting, the variable that sets it."""
    if not (given := {key for key in environ if key.startswith("PDMESH_") and environ[key]}):
        return {}
    return {
        name: variable(spelling)
        for name in kind.model_fields
        for spelling in reversed(spellings(name))
        if variable(spelling) in given
    }


def from_environment(kind: type[ClusterSettings], environ: Mapping[str, str]) -> dict[str, str]:
    """For one of several processes. A port could suit only the gateway."""
    values = {name: environ[key] for name, key in _variables(kind, environ).items()}
    return {k: v for k, v in values.items() if k != "port" or "grpc_port" in kind.model_fields}


def resolve(kind: type[S], given: Mapping[str, object], environ: Mapping[str, str]) -> S:
    """Settings from `given`, then the environment, then the defaults."""
    origins = {name: key for name, key in _variables(kind, environ).items() if name not in given}
    try:
        return kind.model_validate(
            {name: environ[key] for name, key in origins.items()} | {**given}
        )
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            reason = problem["msg"].removeprefix("Value error, ")
            if not problem["loc"] or problem["type"] == "missing":
                problems.append(
                    f"{flag(str(problem['loc'][0]))} is needed" if problem["loc"] else reason
                )
                continue
            name = str(problem["loc"][0])
            value = "not valid" if name in SECRETS else repr(problem["input"])
            problems.append(
                f"{origins.get(name, flag(name))} is {value}: {reason[0].lower()}{reason[1:]}"
            )
        raise StartupError("; ".join(problems)) from None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(message)


def from_flags(kind: type[S], role: str, argv: Sequence[str], environ: Mapping[str, str]) -> S:
    parser = _Parser(
        prog=f"pdmesh {role}",
        usage="%(prog)s [--SETTING VALUE]...",
        description=kind.__doc__,
        epilog="Each flag is also a variable: --log-level is PDMESH_LOG_LEVEL." * (role in ROLES),
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    for name, field in kind.model_fields.items():
        default = (
            ""
            if field.is_required() or field.default in (None, "", [])
            else f" [default: {field.default}]"
        )
        parser.add_argument(
            *map(flag, spellings(name)),
            nargs="?" if field.annotation is bool else None,
            const="true" if field.annotation is bool else None,
            metavar="|".join(choices(field)) or "VALUE",
            help=(description(field) + default).replace("%", "%%"),
        )
    given, unknown = parser.parse_known_args(argv)
    if unknown:
        name = unknown[0].partition("=")[0]
        raise StartupError(f"unknown flag {name}{_suggest(name, map(flag, kind.model_fields))}")
    return resolve(kind, vars(given), environ)


def to_flags(settings: Settings) -> list[str]:
    values = settings.model_dump(exclude_unset=True, exclude=set(SECRETS))
    return [f"{flag(name)}={value}" for name, value in values.items()]


def secret_variables(settings: Settings) -> dict[str, str]:
    """What `to_flags` leaves out, since any user can read a command line."""
    values = {name: value for name, value in settings if name in SECRETS and value}
    return {variable(name): value.get_secret_value() for name, value in values.items()}


def parse_overrides(overrides: Iterable[str]) -> dict[str, dict[str, str]]:
    """Groups `ROLE.KEY=VALUE` by role. A role's own value wins over that of `workers`."""
    targets = {role: [role] for role in ROLES} | {"workers": ["prefill", "decode"]}
    values: dict[str, dict[str, str]] = {role: {} for role in ROLES}
    for override in sorted(overrides, key=lambda text: not text.startswith("workers.")):
        path, equals, value = override.partition("=")
        target, dot, key = path.partition(".")
        if not (equals and dot):
            raise StartupError(f"--set {path}: expected ROLE.KEY=VALUE")
        if target not in targets:
            raise StartupError(f"--set {path}: ROLE must be one of {', '.join(targets)}")
        key = key.replace("-", "_")
        key = ALIASES.get(key, key)
        owners = [role for role in targets[target] if key in ROLES[role].model_fields]
        if not owners:
            known = [name for role in targets[target] for name in ROLES[role].model_fields]
            raise StartupError(f"--set {path}: {target} has no {key}{_suggest(key, known)}")
        for role in owners:
            values[role][key] = value
    return values


def _suggest(name: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""
