"""A request whose logits are NaN gets an error, and costs the mesh no retry and no worker."""

from tests.support.non_finite import (
    NOT_FINITE,
    check_nan_fails_only_its_own_request,
    with_nan_embedding,
)
from tests.support.processes import Up


def test_nan_logits_fail_their_own_request_and_are_logged_and_not_cached(
    model, reference, tmp_path
):
    with Up(with_nan_embedding(model, tmp_path), prefill__chunked_prefill_size=48) as mesh:
        check_nan_fails_only_its_own_request(mesh, reference)
        errors = [line for line in mesh.output.splitlines() if " ERROR " in line]
        logged = [line for line in errors if NOT_FINITE in line]
        assert ["prefill-0" in line for line in logged] == [True, True, True, False]
