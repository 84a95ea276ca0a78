"""The entry point of `pdmesh`, which turns its commands' errors into exit codes."""

import sys

from pdmesh.runtime.signals import die_on_sigint, dying_on_sigint

with dying_on_sigint():  # These imports take a second or more.
    from pdmesh.cli.commands import app
    from pdmesh.errors import ExitError
    from pdmesh.runtime.descriptors import raise_descriptor_limit
    from pdmesh.runtime.disk import explaining_full_disk
    from pdmesh.telemetry.logs import standard_error


def main() -> None:
    die_on_sigint()
    raise_descriptor_limit()
    try:
        with explaining_full_disk():
            app()
    except ExitError as error:
        standard_error().write(f"pdmesh: {error}\n")
        sys.exit(error.exit_code)
    finally:
        die_on_sigint()  # A second Ctrl-C may come while Python exits.
