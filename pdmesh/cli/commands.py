"""Registers the subcommands of `pdmesh`."""

import os
import sys
from importlib.metadata import version
from typing import Annotated, Any

import typer

from pdmesh.cli import bench, chat, control, doctor, jobs, render, run, sizing, status, up, validate
from pdmesh.cli.help import Group
from pdmesh.cli.options import SETTINGS_AS_FLAGS
from pdmesh.cli.parsing import Command
from pdmesh.config.settings import ROLES, WorkerSettings
from pdmesh.config.sources import from_flags
from pdmesh.errors import StartupError
from pdmesh.launch import interpreter
from pdmesh.launch.child import command
from pdmesh.runtime.signals import raise_on_sigint, sigint_blocked

INTERRUPTIBLE = ("bench", "eval", "chat", "status", "doctor", "simulate", "plan")
"""These commands act on a KeyboardInterrupt. Ctrl-C ends any other, unless it runs a mesh."""

app = typer.Typer(
    cls=Group,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"max_content_width": 100, "help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"pdmesh {version('pdmesh')}")
        raise typer.Exit


@app.callback()
def pdmesh(
    context: typer.Context,
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Serve a language model with prefill and decode in separate processes."""
    if context.invoked_subcommand in INTERRUPTIBLE:
        raise_on_sigint()


def _become_service(context: typer.Context) -> None:
    """Replaces this process with the service, which reads its own flags, `--help` included."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    role = str(context.info_name)
    python = _interpreter_of(role, context.args)
    with sigint_blocked():
        os.execv(python, command(python, role, context.args))


def _interpreter_of(role: str, flags: list[str]) -> str:
    kind = ROLES[role]
    if not issubclass(kind, WorkerSettings):
        return sys.executable
    try:
        settings = from_flags(kind, role, flags, os.environ)
    except StartupError:
        return sys.executable  # The service finds the same mistake, and logs it.
    interpreter.check(settings, os.environ)
    return interpreter.find(settings, os.environ)


for takes_settings in (up.up, validate.validate, run.run, render.render):
    app.command(cls=Command, epilog=SETTINGS_AS_FLAGS)(takes_settings)
# This is vLLM's and SGLang's name for `up`.
app.command("serve", cls=Command, epilog=SETTINGS_AS_FLAGS, hidden=True)(up.up)
app.command(cls=Command)(status.status)
for change in (control.scale, control.switch, control.drain, control.down):
    app.command(cls=Command, rich_help_panel="Changing a running mesh")(change)
for sizer in (sizing.calibrate, sizing.simulate, sizing.plan):
    app.command(cls=Command, epilog=SETTINGS_AS_FLAGS, rich_help_panel="Sizing a mesh")(sizer)
app.command(cls=Command)(chat.chat)
app.command(cls=Command)(doctor.doctor)
app.add_typer(bench.app, name="bench")
own_flags: dict[str, Any] = {"add_help_option": False, "context_settings": jobs.OWN_FLAGS}
bench.app.command("sweep", help=jobs.SweepFlags.__doc__, **own_flags)(jobs.sweep)
app.command("eval", help=jobs.EvalFlags.__doc__, **own_flags)(jobs.evaluate)
app.command(cls=Command)(jobs.compare)
for role, kind in ROLES.items():
    app.command(
        role,
        help=kind.__doc__,
        rich_help_panel="One process",
        **own_flags,
    )(_become_service)
