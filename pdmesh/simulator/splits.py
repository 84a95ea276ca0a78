"""The ways to divide a recipe's workers between the roles."""

from dataclasses import replace

from pdmesh.config.roles import with_role
from pdmesh.errors import StartupError
from pdmesh.launch.plan import with_values
from pdmesh.recipes.recipe import Group, Recipe


def with_split(recipe: Recipe, num_prefills: int, num_decodes: int) -> Recipe:
    """A recipe with no prefill group lends its decode workers' settings to that role."""
    for role in ("prefill", "decode"):
        if len(groups := recipe.of_role(role)) > 1:
            names = " and ".join(group.name for group in groups)
            raise StartupError(f"{names} are all {role} groups, and a split needs at most one")
    (decode,) = recipe.of_role("decode")
    groups = [replace(decode, count=num_decodes)]
    gateway = recipe.gateway
    if num_prefills:
        settings = with_role(decode.settings, "prefill", "")
        default = Group("prefill", "prefill", 1, settings, decode.environment)
        prefill = next(iter(recipe.of_role("prefill")), default)
        groups.insert(0, replace(prefill, count=num_prefills))
    elif gateway.local_prefill == "never":
        gateway = with_values(gateway, local_prefill="fallback")
    name = f"{num_prefills}P{num_decodes}D" if num_prefills else f"{num_decodes} aggregated"
    return replace(recipe, name=name, groups=groups, gateway=gateway)


def all_splits(recipe: Recipe, num_workers: int) -> list[Recipe]:
    """The first has only aggregated workers."""
    return [with_split(recipe, count, num_workers - count) for count in range(num_workers)]
