"""What the gateway does for `min_tokens`: what it tells workers, and when a stop string counts."""

import pytest

from pdmesh.sampling.features import LAST_KNOWN_FEATURE, missing_features
from pdmesh.v1 import worker_pb2 as pb
from tests.support.answers import (
    chat_request,
    outputs_of,
    parts_of,
    preprocessor_of,
    save_vocabulary,
)


def test_a_worker_lacks_the_features_that_are_newer_than_it_is():
    assert missing_features(pb.WorkerInfo()) == {pb.FEATURE_MIN_TOKENS}
    info = pb.WorkerInfo(last_known_feature=LAST_KNOWN_FEATURE, missing_features=[pb.FEATURE_SEED])
    assert missing_features(info) == {pb.FEATURE_SEED}


@pytest.mark.parametrize(("min_tokens", "expected"), [(1, "1"), (2, "1;2"), (4, "1;2;3")])
def test_a_stop_string_counts_only_after_min_tokens(tmp_path, min_tokens, expected):
    preprocessor = preprocessor_of(save_vocabulary(tmp_path))
    request = chat_request(stop=[";"], min_tokens=min_tokens)
    token_ids = preprocessor.tokenizer.encode("1;2;3;4")
    assert len(token_ids) == 7
    assert parts_of(outputs_of(preprocessor, request, token_ids)).text == expected
