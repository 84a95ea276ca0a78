"""Options that several commands have."""

from typing import Annotated

import typer


def _first(keys: str | None) -> str | None:
    """The gateway reads the same variables, and takes several keys."""
    return keys and keys.partition(",")[0]


Url = Annotated[str, typer.Option(envvar="PDMESH_URL", help="Address of the gateway.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ApiKey = Annotated[
    str | None, typer.Option(envvar="PDMESH_API_KEY", callback=_first, help="The gateway's key.")
]
AdminKey = Annotated[
    str | None,
    typer.Option(envvar="PDMESH_ADMIN_API_KEY", callback=_first, help="The gateway's admin key."),
]
