"""Says what a request's sampling needs of a worker, since not every engine can do everything."""

from collections.abc import Iterable

from pdmesh.sampling.params import SamplingParams
from pdmesh.v1 import worker_pb2
from pdmesh.v1.worker_pb2 import Feature, WorkerInfo

LAST_KNOWN_FEATURE = max(Feature.values())


def needed_features(sampling: SamplingParams, has_own_seed: bool) -> frozenset[Feature.ValueType]:
    """`has_own_seed` says whether the client chose the seed, and so can tell draws apart."""
    is_random = sampling.temperature > 0
    needs = {
        worker_pb2.FEATURE_SEED: has_own_seed and is_random,
        worker_pb2.FEATURE_PENALTIES: sampling.presence_penalty or sampling.frequency_penalty,
        worker_pb2.FEATURE_LOGIT_BIAS: sampling.logit_bias,
        worker_pb2.FEATURE_MIN_P: sampling.min_p and is_random,
        worker_pb2.FEATURE_GRAMMAR: sampling.grammar,
        worker_pb2.FEATURE_LOGPROBS: sampling.logprobs is not None or sampling.score_prompt,
        worker_pb2.FEATURE_MIN_TOKENS: sampling.min_tokens,
    }
    return frozenset(feature for feature, is_needed in needs.items() if is_needed)


def missing_features(info: WorkerInfo) -> frozenset[Feature.ValueType]:
    """Returns the features that a worker lists as missing, and those that are newer than it is."""
    last_known = info.last_known_feature or worker_pb2.FEATURE_LOGPROBS
    newer = (feature for feature in Feature.values() if feature > last_known)
    return frozenset(info.missing_features).union(newer)


def feature_names(features: Iterable[Feature.ValueType]) -> list[str]:
    """A feature of a later version is named by its number."""
    known = Feature.DESCRIPTOR.values_by_number
    return [
        known[feature].name.removeprefix("FEATURE_").lower() if feature in known else str(feature)
        for feature in sorted(features)
    ]
