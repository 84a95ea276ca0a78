"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

SETTINGS_AS_FLAGS = (
    "Each setting is also a flag, such as --tensor-parallel-size 2 or --api-key KEY, and goes to "
    "every process that has it. `pdmesh gateway --help` and `pdmesh decode --help` list them."
)


def _first_key(keys: str | None) -> str | None:
    """Returns the first key, since the gateway reads the same variables and takes a list."""
    return keys and keys.partition(",")[0]


Url = Annotated[
    str, typer.Option(envvar="PDMESH_URL", metavar="URL", help="The gateway's address.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ApiKey = Annotated[
    str | None,
    typer.Option(
        envvar="PDMESH_API_KEY", metavar="KEY", callback=_first_key, help="The gateway's key."
    ),
]
AdminKey = Annotated[
    str | None,
    typer.Option(
        envvar="PDMESH_ADMIN_API_KEY",
        metavar="KEY",
        callback=_first_key,
        help="The gateway's admin key.",
    ),
]
ServedName = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="Ask for this one of the served models.", show_default="the first"
    ),
]
RecipeFile = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A recipe of pdmesh's, or one of srt-slurm's.")
]
Model = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="Use this Hugging Face model or folder in place of the recipe's."
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="[ROLE.]KEY=VALUE",
        help="Change a setting, as in decode.page_size=32, or a recipe's key. May be repeated.",
    ),
]
Variant = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="Take only this one of the recipe's overrides or sweep points."
    ),
]
ResultsFolder = Annotated[
    Path | None,
    typer.Option(
        metavar="FOLDER",
        help="Write the results to this folder.",
        show_default="a new one in results/",
    ),
]
LauncherName = Annotated[
    Literal["local", "ray"],
    typer.Option(
        metavar="local|ray", help="Run the workers on this machine, or on its Ray cluster."
    ),
]
