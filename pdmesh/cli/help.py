"""Writes the lists in `--help` as plain text, as the commands for single processes do."""

from collections.abc import Iterable
from typing import Any

from typer.core import TyperGroup


class Group(TyperGroup):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        commands: dict[str, Any] = dict(self.commands)
        for name, command in commands.items():
            if not command.hidden:
                panel = command.rich_help_panel
                summary = " ".join(command.help.partition("\n\n")[0].split())
                title = panel if isinstance(panel, str) else "Commands"
                sections.setdefault(title, []).append((name, summary))
        for title, rows in sections.items():
            _write_section(title, rows, formatter)
        write_parameters(self.get_params(ctx), formatter)


def argument_usages(parameters: list[Any]) -> list[str]:
    arguments = [each for each in parameters if each.param_type_name == "argument"]
    return [each.metavar if each.required else f"[{each.metavar}]" for each in arguments]


def write_parameters(parameters: list[Any], formatter: Any) -> None:
    arguments = [each for each in parameters if each.param_type_name == "argument"]
    options = [each for each in parameters if each.param_type_name == "option"]
    _write_section("Arguments", [(each.metavar, each.help) for each in arguments], formatter)
    _write_section("Options", map(_option_row, options), formatter)


def _write_section(title: str, rows: Iterable[tuple[str, str]], formatter: Any) -> None:
    if listed := list(rows):
        with formatter.section(title):
            formatter.write_dl(listed)


def _option_row(option: Any) -> tuple[str, str]:
    usage = ", ".join(option.opts)
    text = option.help
    if option.envvar:
        text += f" Also {option.envvar}."
    if option.is_flag:
        return usage, text
    default = option.show_default if isinstance(option.show_default, str) else option.default
    if default is not None:
        text += f" [default: {default}]"
    return f"{usage} {option.metavar or 'VALUE'}", text
