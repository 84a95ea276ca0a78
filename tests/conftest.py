"""The environment and the tiny models that all suites share."""

import functools
import os
import signal
import sys

import pytest
import torch

from tests.support import families, tiny

pytest.register_assert_rewrite("tests.support.handoff_faults")
torch.set_num_threads(1)
for name in [name for name in os.environ if name.startswith(("PDMESH_", "OTEL_"))]:
    del os.environ[name]
# A test's process may load the transformers back end, which hides the `kernels` package. It must be
# hidden from the start then, and the reference models must not ask for it.
sys.modules.setdefault("kernels", None)
os.environ["USE_HUB_KERNELS"] = "NO"
# The tests start hundreds of processes. Without bytecode files, each would compile the source.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Tests stop their processes with SIGINT. If a script started pytest with `&`, SIGINT is ignored,
# and child processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def reference(model):
    return tiny.Reference(model)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Returns a function from a model family's name to the folder of its tiny checkpoint.

    With `predictable`, the weights are such that draft tokens are often accepted.
    """

    @functools.cache
    def folder_of(name, predictable=False):
        return families.save(tmp_path_factory.mktemp(name), name, predictable)

    return folder_of
