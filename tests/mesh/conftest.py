"""The meshes and the trace collector that the mesh tests share."""

import pytest

from tests.support.collector import Collector
from tests.support.processes import Cluster, Up
from tests.support.scripted import TAGS, save_scripted_model


@pytest.fixture(scope="session")
def collector():
    collector = Collector()
    yield collector
    collector.server.stop(None)


@pytest.fixture(scope="session")
def mesh(model, collector):
    """One mesh with tracing on, shared by the tests that leave it as they found it."""
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
        "OTEL_BSP_SCHEDULE_DELAY": "200",
        "OTEL_RESOURCE_ATTRIBUTES": "team=tests",
    }
    with Up(model, env=env, workers__served_model_name="tiny") as mesh:
        yield mesh


@pytest.fixture(scope="session")
def scripted_model(tmp_path_factory):
    return save_scripted_model(tmp_path_factory.mktemp("scripted"), special_tokens=TAGS)


@pytest.fixture(scope="session")
def scripted_mesh(scripted_model):
    """A mesh whose model says the `SCRIPTS` of tests/support/scripted.py."""
    with Up(scripted_model, workers__served_model_name="scripted") as mesh:
        yield mesh


@pytest.fixture
def cluster(model):
    with Cluster(model) as cluster:
        yield cluster
