"""NaN logits in vLLM fail their own request, and harm no later one."""

import pytest

from tests.support.non_finite import (
    NOT_FINITE,
    check_nan_fails_only_its_own_request,
    with_nan_embedding,
)
from tests.support.processes import Cluster
from tests.vllm.support import start_workers, vllm

pytestmark = pytest.mark.slow


def test_nan_logits_fail_their_own_request_and_are_logged_and_not_cached(
    model, reference, tmp_path
):
    with Cluster(with_nan_embedding(model, tmp_path)) as mesh:
        small = {"max_total_tokens": 256, "max_running_requests": 8}
        prefill = vllm(chunked_prefill_size=48, **small)
        workers = start_workers(mesh, {0: prefill}, {0: vllm(**small)})
        check_nan_fails_only_its_own_request(mesh, reference)
        assert [worker.output.count(NOT_FINITE) for worker in workers.values()] == [3, 1]
