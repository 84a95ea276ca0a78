"""The rules for what a recipe calls things: its own name, and its container's tag."""

import re
from collections.abc import Iterable, Iterator

from pdmesh.recipes.findings import Finding
from pdmesh.recipes.recipe import Recipe
from pdmesh.recipes.srt_aliases import is_alias

CONCURRENCY_IN_NAME = re.compile(r"(?<![a-z])(?:conc|cc)[-_]?(\d+(?:[-_x]\d+)*)(?![a-z\d])")
"""It matches `conc128`, `cc2048x4096` and `conc_1_4`, but no part of `conc2k` or of `-8k1k`."""


def check_container(recipe: Recipe) -> Iterator[Finding]:
    image = recipe.container or ""
    line = recipe.line("container")
    is_file = image.startswith(("/", ".", "~")) or image.endswith((".sqsh", ".sif"))
    is_clusters_alias = recipe.is_srt_slurm and line > 0 and is_alias(image)
    if not image or "@sha256:" in image or is_file or is_clusters_alias:
        return
    tag = image.rpartition("/")[2].rpartition(":")[2]
    if not re.search(r"\d", tag) or tag.startswith("latest"):
        message = f"the container {image} can change from one run to the next"
        yield Finding.warning("mutable-tag", line, message, "name a version or a digest")


def check_names(variants: Iterable[Recipe]) -> Iterator[Finding]:
    """A name is wrong only if no variant that bears it runs any concurrency that it states.

    A variant's label ends its name, so what the label states is what counts.
    """
    by_statement: dict[str, list[Recipe]] = {}
    for recipe in variants:
        if statements := CONCURRENCY_IN_NAME.findall(recipe.name.lower()):
            by_statement.setdefault(statements[-1], []).append(recipe)
    for stated, recipes in by_statement.items():
        benchmarks = [recipe.benchmark for recipe in recipes if recipe.benchmark]
        used = {limit for benchmark in benchmarks for limit in benchmark.concurrency}
        of_evaluations = {recipe.evaluation.concurrency for recipe in recipes if recipe.evaluation}
        if used and (used | of_evaluations).isdisjoint(map(int, re.split(r"\D", stated))):
            runs = ", ".join(map(str, sorted(used)))
            message = f"its name says a concurrency of {stated}, and it runs {runs}"
            line = recipes[0].line("name")
            yield Finding.warning("name-concurrency", line, message, "correct one of them")
