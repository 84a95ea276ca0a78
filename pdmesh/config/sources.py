"""Builds settings from flags, `PDMESH_` variables and `ROLE.KEY=VALUE` overrides."""

import argparse
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NoReturn, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from pdmesh.config.fields import choices, description, shown_default
from pdmesh.config.hints import as_flag, as_override, hint
from pdmesh.config.names import (
    VARIABLE_PREFIX,
    canonical,
    canonical_value,
    flag,
    is_flag,
    spellings,
    usual_flag,
    variable,
)
from pdmesh.config.settings import ROLES, SECRETS, ClusterSettings, GatewaySettings, Settings
from pdmesh.config.targets import OVERRIDE_TARGETS, with_roles
from pdmesh.config.topics import Topic, topic_of
from pdmesh.errors import StartupError

S = TypeVar("S", bound=BaseModel)


def set_variables(kind: type[BaseModel], environ: Mapping[str, str]) -> dict[str, str]:
    """Returns, by setting, the variable that sets it. A setting's own name wins over an alias."""
    given = {key for key in environ if key.startswith(VARIABLE_PREFIX) and environ[key]}
    if not given:
        return {}
    variables: dict[str, str] = {}
    for name in kind.model_fields:
        for key in map(variable, spellings(name)):
            if key in given:
                variables.setdefault(name, key)
    return variables


def _values_of(variables: Mapping[str, str], environ: Mapping[str, str]) -> dict[str, str]:
    return {name: canonical_value(key, environ[key]) for name, key in variables.items()}


def from_environment(kind: type[ClusterSettings], environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables' values for one process of a mesh. PDMESH_PORT is the gateway's."""
    values = _values_of(set_variables(kind, environ), environ)
    if not issubclass(kind, GatewaySettings):
        values.pop("port", None)
    return values


def resolve(kind: type[S], given: Mapping[str, object], environ: Mapping[str, str]) -> S:
    """Takes each setting from `given`, or else from the environment, or else from its default."""
    variables = {
        name: key for name, key in set_variables(kind, environ).items() if name not in given
    }
    try:
        return kind.model_validate({**_values_of(variables, environ), **given})
    except ValidationError as error:
        problems = [_describe(problem, variables) for problem in error.errors()]
        raise StartupError("; ".join(problems)) from None


def _describe(problem: ErrorDetails, variables: Mapping[str, str]) -> str:
    reason = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return reason
    name = str(problem["loc"][0])
    if problem["type"] == "missing":
        return f"{flag(name)} is needed"
    value = "not valid" if name in SECRETS else repr(problem["input"])
    return f"{variables.get(name, flag(name))} is {value}: {reason[0].lower()}{reason[1:]}"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(message)


def _parser(kind: type[BaseModel], command: str) -> _Parser:
    epilog = "Each flag is also a variable: --log-level is PDMESH_LOG_LEVEL."
    parser = _Parser(
        prog=f"pdmesh {command}",
        usage="%(prog)s [--SETTING VALUE]...",
        description=kind.__doc__,
        epilog=epilog if command in ROLES else None,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    # `--help` leaves out a group with no flags.
    groups = {topic: parser.add_argument_group(topic.value) for topic in Topic}
    for name, field in kind.model_fields.items():
        text = description(field)
        if aliases := spellings(name)[1:]:
            text += f" Also {', '.join(map(flag, aliases))}."
        if default := shown_default(field):
            text += f" [default: {default}]"
        is_switch = field.annotation in (bool, bool | None)
        topic = topic_of(field)
        group = groups[topic] if topic else parser
        group.add_argument(
            flag(name),
            nargs="?" if is_switch else None,
            const="true" if is_switch else None,
            metavar="|".join(choices(field)) or "VALUE",
            help=text.replace("%", "%%"),
        )
    return parser


def _for_argparse(argv: Sequence[str], known: Collection[str]) -> list[str]:
    """Gives each known flag its setting's own name."""
    words: list[str] = []
    for previous, word in pairwise(["", *argv]):
        typed, equals, value = usual_flag(word).partition("=")
        name = canonical(typed.removeprefix("--"))
        if words and words[-1] == flag("engine_args"):
            # argparse would take the value in `--engine-args --enforce-eager` for a flag.
            words[-1] += f"={word}"
        elif is_flag(word):
            own_flag = flag(name) if name in known else typed
            words.append(own_flag + equals + canonical_value(typed, value))
        else:
            words.append(canonical_value(previous, word))
    return words


def from_flags(kind: type[S], command: str, argv: Sequence[str], environ: Mapping[str, str]) -> S:
    known = kind.model_fields
    given, rest = _parser(kind, command).parse_known_args(_for_argparse(argv, known))
    if unknown := [word.partition("=")[0] for word in rest if is_flag(word)]:
        raise unknown_flags(unknown, known, f"pdmesh {command}")
    if rest:  # The word isn't shown, since it may be a second API key.
        example = ", as in --model ORG/MODEL" if "model" in known else ""
        raise StartupError(f"a value has no flag; give each value its own{example}")
    return resolve(kind, vars(given), environ)


def unknown_flags(typed: Iterable[str], known: Collection[str], command: str) -> StartupError:
    """Names them all, so that a command that was copied from another server is mended at once."""
    fallback = f"see `{command} --help`"
    if "engine_args" in known:
        fallback += ", and give a vLLM worker its own flags in --engine-args"
    lines = [f"unknown flag {name}; {hint(name, known, as_flag) or fallback}" for name in typed]
    return StartupError("\n".join(lines))


def to_flags(settings: Settings) -> list[str]:
    values = settings.model_dump(exclude_unset=True, exclude=set(SECRETS))
    return [f"{flag(name)}={value}" for name, value in values.items()]


def secret_variables(settings: Settings) -> dict[str, str]:
    """Returns the secrets that `to_flags` leaves out, since any user can read a command line."""
    secrets = {name: value for name, value in settings if name in SECRETS and value}
    return {variable(name): secret.get_secret_value() for name, secret in secrets.items()}


@dataclass(frozen=True)
class _Override:
    target: str
    """A role, or `workers`."""
    setting: str
    value: str
    roles: list[str]
    """The target's roles that have this setting."""


def _unknown_key(path: str, problem: str, roles: Iterable[str]) -> StartupError:
    known = {name for role in roles for name in ROLES[role].model_fields}
    advice = hint(path.rpartition(".")[2], known, as_override) or "see docs/settings.md"
    return StartupError(f"--set {path}: {problem}; {advice}")


def _parse_override(text: str) -> _Override:
    path, equals, value = text.partition("=")
    target, dot, key = path.partition(".")
    if not equals:
        raise StartupError(f"--set {path}: expected KEY=VALUE or ROLE.KEY=VALUE")
    if not dot:
        raise _unknown_key(path, "no process has that setting", ROLES)
    if target not in OVERRIDE_TARGETS:
        raise StartupError(f"--set {path}: ROLE must be one of {', '.join(OVERRIDE_TARGETS)}")
    setting = canonical(key)
    roles = [role for role in OVERRIDE_TARGETS[target] if setting in ROLES[role].model_fields]
    if not roles:
        raise _unknown_key(path, f"{target} has no {setting}", OVERRIDE_TARGETS[target])
    return _Override(target, setting, canonical_value(key, value), roles)


def with_sections(overrides: Iterable[str], other_keys: Collection[str] = ()) -> list[str]:
    """Gives its roles to each setting that has none. Those come first, so that a role's value wins.

    `other_keys` have a meaning of their own without a role.
    """
    shared = []
    others = []
    for text in overrides:
        key, equals, value = text.partition("=")
        if equals and canonical(key) not in other_keys and (placed := with_roles(key, value)):
            shared += placed
        else:
            others.append(text)
    return shared + others


def workers_first(overrides: Iterable[str]) -> list[str]:
    """Orders overrides so that a role's own value is applied after that of `workers`, and wins."""
    return sorted(overrides, key=lambda text: not text.startswith("workers."))


def parse_overrides(overrides: Iterable[str]) -> dict[str, dict[str, str]]:
    """Groups `ROLE.KEY=VALUE` overrides by role."""
    values: dict[str, dict[str, str]] = {role: {} for role in ROLES}
    for override in map(_parse_override, workers_first(with_sections(overrides))):
        for role in override.roles:
            values[role][override.setting] = override.value
    return values


def override_origins(overrides: Iterable[str], role: str) -> dict[str, str]:
    """Returns, by setting, the path of the override that a role takes its value from."""
    return {
        override.setting: f"{override.target}.{override.setting}"
        for override in map(_parse_override, workers_first(with_sections(overrides)))
        if role in override.roles
    }
