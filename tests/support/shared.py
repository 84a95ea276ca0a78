"""Other people's public files, which are not part of the project."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def shared_data(name):
    """`recipes` is a copy of srt-slurm's, and `openai` has openapi.json."""
    folder = Path(os.environ.get("SHARED_DATA", ROOT.parent / "shared" / "data"), name)
    if not folder.is_dir():
        pytest.skip(f"needs the public files in {folder}; see SHARED_DATA in CONTRIBUTING.md")
    return folder
