import pytest

from tests.support.builds import builds_for


@pytest.fixture(scope="module")
def builds():
    return builds_for()
