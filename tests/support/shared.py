"""Finds third parties' public files, which some tests read but the project doesn't include."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def shared_data(name):
    """The folder `recipes` has srt-slurm's recipes, and `openai` has OpenAI's openapi.json."""
    folder = Path(os.environ.get("SHARED_DATA", ROOT.parent / "shared" / "data"), name)
    if not folder.is_dir():
        pytest.skip(f"needs the public files in {folder}; see SHARED_DATA in CONTRIBUTING.md")
    return folder
