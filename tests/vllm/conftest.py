"""A tiny model that vLLM can run, in the place of the usual one."""

import pytest

from tests.support import tiny
from tests.support.needs import need
from tests.vllm.support import PYTHON, TINY_SHAPE


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "vllm":
            item.add_marker(pytest.mark.timeout(900))


@pytest.fixture(scope="session", autouse=True)
def _vllm_is_installed():
    need(PYTHON.exists(), "vLLM; run `make install-vllm`")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("tiny"), **TINY_SHAPE)


@pytest.fixture(scope="session")
def reference(model):
    return tiny.Reference(model)
