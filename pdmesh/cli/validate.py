"""pdmesh validate"""

import dataclasses
import json
import os
from pathlib import Path
from typing import Annotated

import typer

from pdmesh.cli.options import AsJson, Model, Overrides
from pdmesh.recipes.load import Changes, Loaded, load

JSON_VERSION = 1


def validate(
    paths: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Recipes, or folders.")],
    model: Model = None,
    overrides: Overrides = None,
    keys: Annotated[
        bool, typer.Option("--keys", help="List what became of each key of an srt-slurm recipe.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Find the mistakes in recipes, without loading a model. Exits with 1 on an error."""
    files = [file for path in paths for file in sorted(path.rglob("*.y*ml")) or [path]]
    results = [load(str(file), Changes(model, overrides or []), os.environ) for file in files]
    if as_json:
        print(
            json.dumps({"version": JSON_VERSION, "files": list(map(_as_json, results))}, indent=2)
        )
    else:
        for loaded in results:
            _print(loaded, keys)
    raise typer.Exit(any(loaded.findings.errors for loaded in results))


def _as_json(loaded: Loaded) -> dict[str, object]:
    return {
        "file": loaded.file,
        "is_valid": not loaded.findings.errors,
        "variants": list(loaded.recipes),
        "findings": list(map(dataclasses.asdict, loaded.findings.by_line)),
        "keys": list(map(dataclasses.asdict, loaded.findings.keys)),
    }


def _print(loaded: Loaded, with_keys: bool) -> None:
    findings = loaded.findings
    for report in sorted(findings.keys, key=lambda report: report.line) if with_keys else ():
        print(f"{loaded.file}:{report.line}: {report.status}: {report.key}: {report.detail}")
    for finding in findings.by_line:
        print(finding.describe(loaded.file))
    parts = [
        f"errors {len(findings.errors)}, warnings {len(findings.found) - len(findings.errors)}"
    ]
    parts += [f"{len(loaded.recipes)} variants"] * (len(loaded.recipes) > 1)
    parts += [f"keys {loaded.key_counts}"] * bool(findings.keys)
    print(f"{loaded.file}: {'not valid' if findings.errors else 'valid'} ({'; '.join(parts)})")
