"""The options that several commands share."""

from typing import Annotated, Literal

import typer


def _first_key(keys: str | None) -> str | None:
    """Returns the first key, since the gateway reads the same variables and takes a list."""
    return keys and keys.partition(",")[0]


Url = Annotated[str, typer.Option(envvar="PDMESH_URL", help="Address of the gateway.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ApiKey = Annotated[
    str | None,
    typer.Option(envvar="PDMESH_API_KEY", callback=_first_key, help="The gateway's key."),
]
AdminKey = Annotated[
    str | None,
    typer.Option(
        envvar="PDMESH_ADMIN_API_KEY", callback=_first_key, help="The gateway's admin key."
    ),
]
RecipeFile = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A recipe of pdmesh's, or one of srt-slurm's.")
]
Model = Annotated[str | None, typer.Option(help="A Hugging Face model name, or a folder.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="ROLE.KEY=VALUE",
        help="Any setting, or any key of a recipe; may be repeated.",
    ),
]
Variant = Annotated[str | None, typer.Option(help="One of the recipe's overrides or sweep points.")]
LauncherName = Annotated[
    Literal["local", "ray"],
    typer.Option(help="Where workers run: here, or on the Ray cluster that this machine is in."),
]
