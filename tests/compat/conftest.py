"""Fixtures for the tests that run the release beside the checkout."""

import contextlib

import pytest

from tests.compat.versions import CURRENT, RELEASED, Probe
from tests.support.processes import Up


@pytest.fixture(scope="session", autouse=True)
def _release_is_unpacked():
    if not RELEASED.python.exists():
        pytest.fail("the release isn't unpacked; run these tests with `make test-compat`")


@contextlib.contextmanager
def _mesh_of(version, model, probe):
    settings = {
        "workers__served_model_name": "tiny",
        "workers__attention_backend": version.attention_backend,
    }
    with Up(model, program=version.program, env=probe.env, **settings) as mesh:
        probe.assert_whole_mesh_runs(version)
        yield mesh


@pytest.fixture(scope="session")
def released_mesh(model, tmp_path_factory):
    with _mesh_of(RELEASED, model, Probe(tmp_path_factory.mktemp("probe"))) as mesh:
        yield mesh


@pytest.fixture(scope="session")
def current_mesh(model, tmp_path_factory):
    with _mesh_of(CURRENT, model, Probe(tmp_path_factory.mktemp("probe"))) as mesh:
        yield mesh
