"""`pdmesh render` prints a recipe for Slurm or Kubernetes."""

import os
from typing import Annotated, Literal

import typer

from pdmesh.cli.options import Model, Overrides, RecipeFile, Variant
from pdmesh.launch import kubernetes, slurm
from pdmesh.recipes.load import RecipeOptions, load_single
from pdmesh.runtime.output import show
from pdmesh.telemetry.logs import configure_logs


def render(
    target: Annotated[
        Literal["slurm", "kubernetes"],
        typer.Argument(metavar="slurm|kubernetes", help="The system that will run the recipe."),
    ],
    file: RecipeFile,
    model: Model = None,
    overrides: Overrides = None,
    variant: Variant = None,
) -> None:
    """Print a recipe as a Slurm batch script, or as Kubernetes manifests."""
    configure_logs("render", "info")
    recipe = load_single(file, RecipeOptions(model, overrides or [], variant), os.environ)
    show((slurm if target == "slurm" else kubernetes).render(recipe), end="")
