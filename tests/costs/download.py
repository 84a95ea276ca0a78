"""Fetches the default model's tokenizer, for tests that then run without a network."""

from pdmesh.checkpoint.files import locate
from pdmesh.config.settings import DEFAULT_MODEL

if __name__ == "__main__":
    locate(DEFAULT_MODEL, weights=False)
