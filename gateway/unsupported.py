"""Names the parameter at fault when no worker has a feature that a request needs."""

from pdmesh.errors import RequestError, invalid
from pdmesh.sampling.features import feature_names
from pdmesh.v1.worker_pb2 import FEATURE_GRAMMAR, FEATURE_PENALTIES, Feature

from .request import Request
from .routing.capabilities import UnsupportedError


def as_invalid_parameter(error: UnsupportedError, request: Request) -> RequestError:
    first, *others = (_parameter(feature, request) for feature in sorted(error.features))
    return invalid(first, error.reason(" together with ".join(["it", *others])))


def _parameter(feature: Feature.ValueType, request: Request) -> str:
    """Most features have the name of the one parameter that needs them."""
    if feature == FEATURE_GRAMMAR:
        return request.constraint_field
    if feature == FEATURE_PENALTIES:
        return "presence_penalty" if request.sampling.presence_penalty else "frequency_penalty"
    return feature_names([feature])[0]
