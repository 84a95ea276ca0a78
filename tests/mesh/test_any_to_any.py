"""Heterogeneous workers in one mesh, where each prefill worker hands off to each decode worker."""

import itertools

import pytest

from tests.support import tiny
from tests.support.pairs import check_pair, logprob_errors, start_workers, terms
from tests.support.processes import Cluster, Up, events, run_cli

PROMPTS = [tiny.prompt_of(length) for length in (1, 23, 24, 25, 64, 65, 129, 1900)]
SMALL_STAGING = {"staging_buffer_mb": 1}  # The longest prompt's KV is larger than this.


@pytest.fixture(scope="module")
def geometries(model):
    prefills = {
        "nhd": {"page_size": 16, "chunked_prefill_size": 50},
        "hnd": {"page_size": 64, "kv_layout": "hnd"},
        "5d": {"page_size": 24, "kv_layout": "vectorized_5d", "chunked_prefill_size": 4096},
    }
    decodes = {
        "nhd": {"page_size": 16},
        "hnd": {"page_size": 128, "kv_layout": "hnd", "kv_checksum": True},
        "5d": {"page_size": 16, "kv_layout": "vectorized_5d", "decode_attention_backend": "torch"},
        "fp8": {"page_size": 16, "kv_cache_dtype": "fp8_e4m3", "kv_checksum": True},
    }
    with Cluster(model) as cluster:
        start_workers(cluster, prefills, decodes, transport="auto", **SMALL_STAGING)
        yield cluster
        cluster.await_idle()


@pytest.mark.parametrize(
    "pair", list(itertools.product(["nhd", "hnd", "5d"], repeat=2)), ids="-".join
)
def test_any_layout_and_page_size_hands_off_to_any_other(geometries, reference, pair):
    check_pair(geometries, reference, *pair, PROMPTS, 10)


def test_equal_geometries_transfer_directly_and_different_ones_are_staged(geometries):
    assert terms(geometries, "nhd", "nhd") == "direct"
    assert terms(geometries, "5d", "hnd") == "converted, staged, checksummed"


def test_an_fp8_kv_cache_gives_logprobs_that_are_close_but_not_equal(geometries, reference):
    errors = logprob_errors(geometries, reference, "5d", "fp8", PROMPTS, 10)
    assert 1e-3 < sum(errors) / len(errors) < 0.3


@pytest.mark.slow
def test_doctor_shows_each_pair_with_its_bandwidth(geometries):
    result = run_cli("doctor", "--bootstrap", geometries.address)
    pairs = [line for line in result.stdout.splitlines() if " pair " in line]
    assert len(pairs) == 12
    assert all(line.startswith("ok") and float(line.split()[-2]) > 0 for line in pairs)
    assert "prefill-5d -> decode-hnd" in result.stdout
    assert all(word in result.stdout for word in ("native kernels", "RDMA", "locked memory"))


def test_the_fake_transport_needs_no_prefill_worker_and_marks_its_responses(model):
    with Up(model, "--prefill=0", "--transport=fake") as mesh:
        reply = mesh.request(tiny.prompt_of(3000), 5).json()
        assert (reply["fake"], reply["usage"]["completion_tokens"]) == (True, 5)
        assert all(event["fake"] for event in events(mesh.request([5], 3, stream=True)) if event)
        assert mesh.workers()["decode-0"]["prompt_tokens_computed"] == 2
