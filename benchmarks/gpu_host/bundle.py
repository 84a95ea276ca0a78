"""What a bundle holds: part of the checkout, and a folder of wheels with its manifest."""

import json
import platform
import subprocess
import sysconfig
from dataclasses import asdict, dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WHEELS = Path(".wheels")
MANIFEST = WHEELS / "manifest.json"
FORMAT_VERSION = 1
PACKAGE_PATHS = [
    "pdmesh",
    "gateway",
    "services",
    "pyproject.toml",
    "setup.py",
    "README.md",
    "LICENSE",
]
"""pip builds pdmesh from these."""
RUN_PATHS = [
    "benchmarks/gpu.py",
    "benchmarks/gpu_host",
    "benchmarks/servers.py",
    "tests/conftest.py",
    "tests/gpu",
    "tests/support",
    "pyproject.toml",
]
"""The tests and the measurements run from these."""


@dataclass(frozen=True)
class Manifest:
    python: str
    machine: str
    commit: str = ""
    """A checkout's manifest has none, since its source can change after its wheels are fetched."""
    version: int = FORMAT_VERSION

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"


def read_manifest(root: Path) -> Manifest:
    """Raises ValueError unless there are wheels, and they suit this interpreter."""
    path = root / MANIFEST
    try:
        stored = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise ValueError(f"can't read {path}: {error}; `make gpu-wheels` writes it") from None
    if stored.get("version") != FORMAT_VERSION:
        raise ValueError(
            f"{path} has version {stored.get('version')}, and {FORMAT_VERSION} is expected; "
            "run `make gpu-wheels` again"
        )
    manifest = Manifest(**stored)
    python = sysconfig.get_python_version()
    if (manifest.python, manifest.machine) != (python, platform.machine()):
        raise ValueError(
            f"the wheels are for Python {manifest.python} on {manifest.machine}; for this host, "
            f"fetch them with GPU_PYTHON={python} GPU_MACHINE={platform.machine()}"
        )
    return manifest


def commit_of(root: Path) -> str:
    command = ["git", "-C", str(root), "describe", "--always", "--dirty"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
