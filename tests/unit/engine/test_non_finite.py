"""Logits that aren't finite fail their own sequence, and leave nothing behind."""

import functools

import pytest

from pdmesh.engine.runner.model_runner import ModelRunner
from pdmesh.engine.scheduler.steps import ModelInput, SequenceInput
from pdmesh.kv.spans import TokenSpan
from tests.support.loaded import Loaded
from tests.support.non_finite import NAN_TOKEN, check_steps_beside_and_after_nan, with_nan_embedding


@pytest.fixture(scope="module")
def spoiled(checkpoint, tmp_path_factory):
    return functools.cache(
        lambda family: with_nan_embedding(checkpoint(family), tmp_path_factory.mktemp(family))
    )


@pytest.mark.parametrize(("backend", "batched_sampling"), [("auto", False), ("torch", True)])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"weight_dtype": "int8", "kv_layout": "vectorized_5d"}),
        ("qwen3_5", {}),
        ("mimo", {"kv_cache_dtype": "bfloat16"}),
        ("deepseek", {}),
        ("granite_moe", {"dtype": "bfloat16"}),
    ],
)
def test_nan_reaches_neither_its_batch_nor_the_next_user_of_its_pages(
    spoiled, family, settings, backend, batched_sampling
):
    loaded = Loaded(spoiled(family), attention_backend=backend, **settings)
    check_steps_beside_and_after_nan(loaded, batched_sampling)


@pytest.mark.parametrize("batched_sampling", [False, True])
@pytest.mark.parametrize("num_scores", [None, 1])
def test_nan_is_found_in_a_chunk_that_does_not_end_its_prompt(
    spoiled, batched_sampling, num_scores
):
    loaded = Loaded(spoiled("qwen3_moe"))
    runner = ModelRunner(loaded.model, loaded.kv_memory, batched_sampling=batched_sampling)
    chunks = [
        SequenceInput(TokenSpan(0, 3, [[page]]), tokens, None, 5, 0, num_scores=num_scores)
        for page, tokens in enumerate([[5, NAN_TOKEN, 6], [5, 6, 7]])
    ]
    outputs = runner.run(ModelInput(chunks))
    assert [(output.is_non_finite, output.tokens) for output in outputs] == [
        (True, []),
        (False, []),
    ]
