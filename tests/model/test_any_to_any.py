"""The default model on heterogeneous workers. Run with -s to see the lossy dtypes' errors."""

import itertools

import pytest

from pdmesh.config.settings import DEFAULT_MODEL
from tests.support.pairs import check_pair, logprob_errors, start_workers
from tests.support.processes import Cluster

pytestmark = pytest.mark.timeout(600)

LAYOUTS = ["nhd", "hnd", "vectorized_5d"]
COUNT = 16


@pytest.fixture
def cluster():
    with Cluster(DEFAULT_MODEL) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def few_prompts(prompts):
    return [prompt for prompt in prompts if len(prompt) in (1, 17, 48, 64, 257)]


def check_all(cluster, reference, prompts, setting, pairs):
    sides = ({value: {setting: value} for value in side} for side in zip(*pairs, strict=True))
    start_workers(cluster, *sides, transport="auto")
    for pair in pairs:
        check_pair(cluster, reference, *pair, prompts, COUNT)


def test_all_nine_layout_pairs_match_transformers(cluster, reference, few_prompts):
    check_all(
        cluster, reference, few_prompts, "kv_layout", list(itertools.product(LAYOUTS, repeat=2))
    )


def test_unequal_page_sizes_match_transformers(cluster, reference, few_prompts):
    check_all(
        cluster, reference, few_prompts, "page_size", [(16, 64), (64, 16), (32, 128), (24, 16)]
    )


def test_unequal_tensor_parallel_sizes_match_transformers(cluster, reference, few_prompts):
    check_all(cluster, reference, few_prompts, "tensor_parallel_size", [(1, 3), (3, 1)])


def test_lossy_kv_dtypes_keep_logprobs_near_transformers(cluster, reference, prompts):
    bounds = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 5e-2, "fp8_e4m3": 0.3}
    workers = {dtype: {"kv_cache_dtype": dtype, "kv_checksum": True} for dtype in bounds}
    start_workers(cluster, workers, workers, transport="auto")
    for prefill, decode in dict.fromkeys(pair for d in bounds for pair in [("float32", d), (d, d)]):
        errors = logprob_errors(cluster, reference, prefill, decode, prompts[:-1], COUNT)
        mean = sum(errors) / len(errors)
        print(f"\n{prefill} to {decode}: logprob error mean {mean:.2g}, max {max(errors):.2g}")
        assert mean < bounds[decode]
