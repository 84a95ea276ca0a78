"""Finds and checks the Python interpreter that a process runs under; see `engine_python`."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from pdmesh.config.settings import Settings, WorkerSettings
from pdmesh.errors import StartupError

PROBE_TIMEOUT_S = 60
PROBE_ANSWER = "missing:"
PROBE = (
    "import importlib.util, sys; "
    f"print('{PROBE_ANSWER}', *(n for n in sys.argv[1:] if not importlib.util.find_spec(n)))"
)
"""This prints the packages that the interpreter lacks. It imports none, so it is quick."""


def is_relative(engine_python: str) -> bool:
    """A bare name is not relative, since it is looked up on the PATH."""
    return os.sep in engine_python and not engine_python.startswith((os.sep, "~"))


def find(settings: Settings, environ: Mapping[str, str]) -> str:
    """Returns the interpreter's path. Its links stay, since a venv's python is known by its own."""
    if not (isinstance(settings, WorkerSettings) and settings.engine_python):
        return sys.executable
    given = settings.engine_python
    path = os.path.expanduser(given)  # pathlib would drop a leading ".".
    if found := shutil.which(path, path=environ.get("PATH")):
        return str(Path(found).absolute())
    if os.sep not in path:
        problem = "is not on the PATH"
    elif os.access(path, os.F_OK):
        problem = "is not an executable file"
    else:
        problem = f"doesn't exist in {Path.cwd()}" if is_relative(path) else "doesn't exist"
    remedy = "give the python of an environment, such as VENV/bin/python"
    raise StartupError(f"engine_python is {given}, which {problem}; {remedy}")


def check(settings: WorkerSettings, environ: Mapping[str, str]) -> None:
    """Refuses a worker whose interpreter lacks pdmesh or the engine. `environ` is the worker's."""
    if settings.engine == "pdmesh" and not settings.engine_python:
        return
    missing = _missing_packages(settings, environ)
    if not missing:
        return
    if settings.engine_python:
        raise StartupError(
            f"engine_python is {settings.engine_python}, which lacks {' and '.join(missing)}; "
            "install pdmesh and the engine in one environment"
        )
    raise StartupError(
        f"engine is {settings.engine}, which {sys.executable} lacks; "
        "set engine_python to a Python that has both it and pdmesh"
    )


def _missing_packages(settings: WorkerSettings, environ: Mapping[str, str]) -> list[str]:
    python = find(settings, environ)
    packages = sorted({"pdmesh", settings.engine})  # An engine is named after its package.
    try:
        probe = subprocess.run(
            [python, "-P", "-c", PROBE, *packages],
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=PROBE_TIMEOUT_S,
        )
    except OSError as error:
        reason = str(error.strerror)
    except subprocess.TimeoutExpired:
        reason = f"it gave no answer in {PROBE_TIMEOUT_S} s"
    else:
        for line in probe.stdout.splitlines():
            if line.startswith(PROBE_ANSWER):
                return line.split()[1:]
        reason = probe.stderr.strip().partition("\n")[0] or f"exit code {probe.returncode}"
    raise StartupError(
        f"engine_python is {settings.engine_python or python}, which doesn't run as "
        f"Python 3.11 or later ({reason})"
    )
