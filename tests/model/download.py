"""Fetches the default model, for tests that then run without a network."""

from pdmesh.config.settings import DEFAULT_MODEL
from pdmesh.models.families import fetch

if __name__ == "__main__":
    fetch(DEFAULT_MODEL)
