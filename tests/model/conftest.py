"""The default model's reference in transformers, and prompts of real text."""

from pathlib import Path

import pytest

from pdmesh.checkpoint.files import locate
from pdmesh.config.settings import DEFAULT_MODEL
from tests.support.tiny import Reference

LENGTHS = [1, 2, 15, 16, 17, 31, 32, 33, 47, 48, 49, 64, 255, 256, 257, 2000]


@pytest.fixture(scope="session")
def reference():
    return Reference(locate(DEFAULT_MODEL, weights=True))


@pytest.fixture(scope="session")
def prompts(reference):
    prose = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())
    tokens = reference.tokenizer.encode(prose)
    prompts = [tokens[len(LENGTHS) - index :][:length] for index, length in enumerate(LENGTHS)]
    assert list(map(len, prompts)) == LENGTHS
    return prompts
