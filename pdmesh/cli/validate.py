"""`pdmesh validate` reports the mistakes in recipes."""

import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from pdmesh.cli.options import AsJson, Model, Overrides
from pdmesh.errors import StartupError
from pdmesh.recipes.findings import Finding
from pdmesh.recipes.load import LoadedFile, RecipeOptions, load
from pdmesh.recipes.recipe import Recipe
from pdmesh.runtime.output import show

JSON_VERSION = 1


def validate(
    paths: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Recipes, or folders of them.")
    ],
    model: Model = None,
    overrides: Overrides = None,
    keys: Annotated[
        bool, typer.Option("--keys", help="List what became of each key of an srt-slurm recipe.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Find the mistakes in recipes, without loading any weights. Exits with 1 on an error."""
    options = RecipeOptions(model, overrides or [])
    results = [load(str(file), options, os.environ) for path in paths for file in _files(path)]
    for loaded in results:
        for recipe in loaded.recipes.values():
            loaded.findings.add(_check_models(recipe))
    if as_json:
        files = [_as_json(loaded) for loaded in results]
        show(json.dumps({"version": JSON_VERSION, "files": files}, indent=2))
    else:
        for loaded in results:
            _print(loaded, keys)
    if any(loaded.findings.errors for loaded in results):
        raise typer.Exit(1)


def _files(path: Path) -> list[Path]:
    """Returns a folder's YAML files, or else the path itself."""
    return sorted(path.rglob("*.y*ml")) or [path]


def _check_models(recipe: Recipe) -> Iterator[Finding]:
    """Checks each group against its model's config.json, if that is on this host."""
    # These load numpy, which other commands don't need.
    from pdmesh.checkpoint.files import config_at_hand
    from pdmesh.launch.model_check import check_model, check_settings
    from pdmesh.models.select import MissingExtraError

    for group in recipe.groups:
        settings = group.settings
        if not (folder := config_at_hand(settings.model, settings.model_revision)):
            continue
        line = recipe.line_of(group, "model")
        try:
            check_model(folder, settings)
            check_settings(folder, settings)
        except MissingExtraError as error:
            yield Finding.warning("model", line, "the model wasn't checked", str(error))
        except StartupError as error:
            reason, _, remedy = str(error).partition("; ")
            yield Finding.error("model", line, reason, remedy or "change the model or its settings")


def _as_json(loaded: LoadedFile) -> dict[str, object]:
    return {
        "file": loaded.file,
        "is_valid": not loaded.findings.errors,
        "variants": list(loaded.recipes),
        "findings": list(map(_finding_as_json, loaded.findings.by_line)),
        "keys": list(map(dataclasses.asdict, loaded.findings.keys)),
    }


def _finding_as_json(finding: Finding) -> dict[str, object]:
    return {name: value for name, value in dataclasses.asdict(finding).items() if name != "cause"}


def _print(loaded: LoadedFile, with_keys: bool) -> None:
    findings = loaded.findings
    if with_keys:
        for report in sorted(findings.keys, key=lambda report: report.line):
            show(f"{loaded.file}:{report.line}: {report.status}: {report.key}: {report.detail}")
    for finding in findings.by_line:
        show(finding.describe(loaded.file))
    summary = f"errors {len(findings.errors)}, warnings {len(findings.warnings)}"
    if len(loaded.recipes) > 1:
        summary += f"; {len(loaded.recipes)} variants"
    if findings.keys:
        summary += f"; keys {loaded.key_counts}"
    show(f"{loaded.file}: {'not valid' if findings.errors else 'valid'} ({summary})")
