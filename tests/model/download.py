"""Fetches the default model and, with --all, a larger one, for tests that then run offline."""

import sys

from pdmesh.config.settings import DEFAULT_MODEL
from pdmesh.models.families import fetch

TOOL_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

if __name__ == "__main__":
    fetch(DEFAULT_MODEL)
    if "--all" in sys.argv:
        fetch(TOOL_MODEL)
