"""A mesh on which a request costs what it would on a real model, but for the model's steps."""

import shutil

import pytest

from pdmesh.checkpoint.files import locate
from pdmesh.config.settings import DEFAULT_MODEL
from tests.support import tiny
from tests.support.costs import Meter
from tests.support.processes import Up, has_ended

SMOLLM2_VOCAB_SIZE = 49152
CONTEXT_LENGTH = 65536


@pytest.fixture(scope="session")
def wide_model(tmp_path_factory):
    """A tiny model with SmolLM2's tokenizer and chat template, and a long context."""
    folder = tiny.save_model(
        tmp_path_factory.mktemp("wide"),
        vocab_size=SMOLLM2_VOCAB_SIZE,
        max_position_embeddings=CONTEXT_LENGTH,
    )
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(locate(DEFAULT_MODEL, weights=False) / name, folder / name)
    return folder


@pytest.fixture(scope="module")
def mesh(wide_model):
    """Its memory is capped, and none of the processes that `up` started may die."""
    with Up(wide_model) as up:
        up.tokens("Hello", 2)
        up.meter = Meter(up.popen.pid)
        up.meter.cap_memory()
        services = up.meter.processes()[0].children()
        yield up
        assert not any(map(has_ended, services))
