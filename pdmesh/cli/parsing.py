"""Reads the flags that a command doesn't declare: settings, and other servers' habits."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from typer.core import TyperCommand

from pdmesh.cli.help import argument_usages, write_parameters
from pdmesh.config.hints import is_switch
from pdmesh.config.names import canonical, flag, is_flag, usual_flag
from pdmesh.config.settings import SETTING_NAMES
from pdmesh.config.sources import unknown_flags
from pdmesh.config.targets import with_roles
from pdmesh.errors import StartupError

SWITCH_VALUES = ("true", "false", "yes", "no", "on", "off", "1", "0")


class Command(TyperCommand):
    """A command that has `--set` also takes each setting as a flag."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options: list[Any] = self.get_params(ctx)
        takes_value = {
            name: not option.is_flag
            for option in options
            if option.param_type_name == "option"
            for name in option.opts + option.secondary_opts
        }
        return super().parse_args(ctx, _with_declared_flags(args, takes_value, ctx.command_path))

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *argument_usages(self.get_params(ctx))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        write_parameters(self.get_params(ctx), formatter)


def _with_declared_flags(
    argv: Sequence[str], takes_value: Mapping[str, bool], command: str
) -> list[str]:
    """Refuses unknown flags, and turns settings into `--set`s, which the user's own then follow."""
    takes_settings = "--set" in takes_value
    words = deque(argv)
    overrides: list[str] = []
    kept: list[str] = []
    unknown: list[str] = []
    while words and words[0] != "--":
        if not is_flag(words[0]):
            kept.append(words.popleft())
            continue
        typed, equals, value = usual_flag(words.popleft()).partition("=")
        name = canonical(typed.removeprefix("--"))
        if flag(name) in takes_value:
            kept.append(flag(name) + equals + value)
            if takes_value[flag(name)] and not equals and words:
                kept.append(words.popleft())
        elif takes_settings and name in SETTING_NAMES:
            value = value if equals else _take_value(typed, name, words)
            overrides += with_roles(typed.removeprefix("--"), value)
        else:
            unknown.append(typed)
    if unknown:
        known = {canonical(name.removeprefix("--")) for name in takes_value}
        if takes_settings:
            known |= SETTING_NAMES
        raise unknown_flags(unknown, known, command)
    return [*(f"--set={override}" for override in overrides), *kept, *words]


def _take_value(typed: str, setting: str, words: deque[str]) -> str:
    if is_switch(setting):
        return words.popleft() if words and words[0].lower() in SWITCH_VALUES else "true"
    if not words or (is_flag(words[0]) and setting != "engine_args"):
        raise StartupError(f"{typed} needs a value")
    return words.popleft()
