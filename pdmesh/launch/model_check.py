"""Finds out, from config.json alone, whether a worker can serve its model.

A model that transformers builds is checked in a process of its own, under the worker's
interpreter. So a supervisor never loads torch, and need not have transformers.
"""

import functools
import os
import subprocess
import sys
from pathlib import Path

from pdmesh.checkpoint.limits import read_limits
from pdmesh.config.settings import WorkerSettings
from pdmesh.errors import StartupError
from pdmesh.models import families
from pdmesh.models.select import MissingExtraError, read_spec, uses_transformers

TIMEOUT_S = 600
DECIDING_SETTINGS = {
    "model",
    "json_model_override_args",
    "model_impl",
    "context_length",
    "tensor_parallel_size",
    "data_parallel_size",
    "enable_dp_attention",
    "expert_parallel_size",
    "speculative_algorithm",
}
LACKS_EXTRA_EXIT_CODE = 4


def check_model(folder: Path, settings: WorkerSettings, python: str = sys.executable) -> None:
    """Raises StartupError if the model can't be served. vLLM is left to check its own models.

    For one of pdmesh's own families, `check_settings` checks the settings.
    """
    if settings.engine != "pdmesh":
        read_limits(folder, settings.model, settings.model_overrides)
    elif not uses_transformers(folder, settings):
        families.read_spec(folder, settings.model, settings.model_overrides)
    elif error := _ask_child(python, folder, settings.model_dump_json(include=DECIDING_SETTINGS)):
        raise error


def check_settings(folder: Path, settings: WorkerSettings) -> None:
    """Raises StartupError if the settings don't suit a model of one of pdmesh's own families.

    A launcher leaves this check to the workers, so that `run` records the failure in its results.
    """
    if settings.engine == "pdmesh" and not uses_transformers(folder, settings):
        read_spec(folder, settings)


@functools.cache
def _ask_child(python: str, folder: Path, settings_json: str) -> StartupError | None:
    command = [python, "-P", "-m", __name__, str(folder), settings_json]
    try:
        child = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return StartupError(f"transformers didn't build the model in {folder} in {TIMEOUT_S} s")
    if not child.returncode:
        return None
    lines = (child.stdout.strip() or child.stderr.strip()).splitlines()
    reason = lines[-1] if lines else f"checking {folder} ended with code {child.returncode}"
    lacks_extra = child.returncode == LACKS_EXTRA_EXIT_CODE
    return MissingExtraError(reason) if lacks_extra else StartupError(reason)


def main() -> None:
    folder, settings_json = sys.argv[1:]
    os.environ["HF_HUB_OFFLINE"] = "1"  # Only config.json is needed.
    try:
        read_spec(Path(folder), WorkerSettings.model_validate_json(settings_json))
    except StartupError as error:
        print(error)
        sys.exit(LACKS_EXTRA_EXIT_CODE if isinstance(error, MissingExtraError) else error.exit_code)


if __name__ == "__main__":
    main()
