import functools
import os
import signal

import pytest
import torch

from tests.support import families, tiny

torch.set_num_threads(1)
for name in [name for name in os.environ if name.startswith(("PDMESH_", "OTEL_"))]:
    del os.environ[name]
# Hundreds of processes are started, and each would compile the source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Tests stop their processes with SIGINT, which these would ignore under a script's `&`.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def reference(model):
    return tiny.Reference(model)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of one of the larger families."""

    @functools.cache
    def folder_of(name, guessable=False):
        return families.save(tmp_path_factory.mktemp(name), name, guessable)

    return folder_of
