"""srt-slurm's public recipes in which a worker has more ranks than a node has GPUs."""

from pdmesh.recipes.load import RecipeOptions, load
from tests.support.shared import shared_data


def wide_recipes():
    """Returns each such variant that validates, and checks that no wide-EP file is missed."""
    files = sorted(shared_data("recipes").rglob("*.yaml"))
    found = {}
    for file in files:
        loaded = load(str(file), RecipeOptions(), {})
        for label, recipe in ({} if loaded.findings.errors else loaded.recipes).items():
            largest = max(group.settings.num_ranks for group in recipe.groups)
            if largest > recipe.resources.gpus_per_node:
                found[file, label] = recipe
    named = {file for file in files if file.name.startswith("wideep")}
    assert len(named) == 8
    assert named <= {file for file, _ in found}
    return list(found.values())
