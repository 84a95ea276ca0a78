"""Skips a test whose dependency is missing on a developer's machine, and fails it in CI."""

import importlib.util
import os

import pytest

TRANSPORTS = ["mooncake", "mooncake_tcp", "nixl", "grpc"]
# Without an RDMA device, `mooncake` falls back to `mooncake_tcp`, and so would repeat it.
DISTINCT_TRANSPORTS = TRANSPORTS[1:]


def quick(values, *kept):
    """Marks every parameter but those in `kept` as slow, so that `make test` skips it."""
    return [
        value if value in kept else pytest.param(value, marks=pytest.mark.slow) for value in values
    ]


def need(present, what):
    if present:
        return
    if os.environ.get("CI"):
        pytest.fail(f"needs {what}")
    pytest.skip(f"needs {what}")


def need_transport(name):
    module = name.removesuffix("_tcp")
    need(importlib.util.find_spec(module), f"the {module} package")
