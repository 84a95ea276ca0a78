"""What a test may lack on a developer's machine, and must have in CI."""

import importlib.util
import os

import pytest

TRANSPORTS = ["mooncake", "mooncake_tcp", "nixl", "grpc"]
DISTINCT_TRANSPORTS = TRANSPORTS[1:]


def quick(values, *kept):
    """Parameters of which `make test` takes only `kept`, and `make test-slow` the others."""
    return [x if x in kept else pytest.param(x, marks=pytest.mark.slow) for x in values]


def need(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def need_transport(name):
    module = name.removesuffix("_tcp")
    need(importlib.util.find_spec(module), f"the {module} package")
