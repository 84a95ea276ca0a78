"""pdmesh render"""

import os
from typing import Annotated, Literal

import typer

from pdmesh.cli.options import Model, Overrides, RecipeFile, Variant
from pdmesh.launch import kubernetes, slurm
from pdmesh.recipes.load import Changes, only
from pdmesh.telemetry.logs import configure_logs


def render(
    target: Annotated[Literal["slurm", "kubernetes"], typer.Argument()],
    file: RecipeFile,
    model: Model = None,
    overrides: Overrides = None,
    variant: Variant = None,
) -> None:
    """Print a recipe as a Slurm batch script, or as Kubernetes manifests."""
    configure_logs("render", "info")
    recipe = only(file, Changes(model, overrides or [], variant), os.environ)
    print((slurm if target == "slurm" else kubernetes).render(recipe), end="")
