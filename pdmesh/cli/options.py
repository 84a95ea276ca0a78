"""Options that several commands have."""

from typing import Annotated

import typer

Url = Annotated[str, typer.Option(envvar="PDMESH_URL", help="Address of the gateway.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
