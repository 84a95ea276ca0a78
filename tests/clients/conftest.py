"""One mesh with API keys, which the tests of third-party clients share."""

import pytest

from tests.support.processes import Up

KEYS = {"PDMESH_API_KEY": "client-key", "PDMESH_ADMIN_API_KEY": "admin-key"}


@pytest.fixture(scope="session")
def mesh_with_keys(model):
    with Up(model, "--transport=grpc", env=KEYS, workers__served_model_name="tiny") as mesh:
        mesh.grpc = mesh.expect(r"gRPC +(\S+)\n  bootstrap")[1]
        yield mesh
