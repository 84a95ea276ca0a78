import os

import pytest
import torch

from tests.support import tiny

torch.set_num_threads(1)
for name in [name for name in os.environ if name.startswith(("PDMESH_", "OTEL_"))]:
    del os.environ[name]


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def reference(model):
    return tiny.Reference(model)
