"""Sampling from one row of logits."""

from collections import Counter

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from pdmesh.engine.runner.batch_sampler import Draw, sample_batch
from pdmesh.engine.runner.sampler import sample, uniform
from pdmesh.errors import RequestError
from pdmesh.sampling.params import SamplingParams

LOGITS = torch.tensor([[1.0, 3.0, -2.0, 2.5, 0.0, 2.0]])


def draws(logits, count, **settings):
    sampling = SamplingParams(**settings)
    return [sample(logits[0], sampling, position).id for position in range(count)]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, 0, 1.0), (2.0, 3, 1.0), (0.7, 0, 0.8), (3.0, 4, 0.6)]
)
def test_draws_follow_the_distribution_that_transformers_gives(temperature, top_k, top_p):
    scores = TemperatureLogitsWarper(temperature)(None, LOGITS)
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 99)(None, scores))
    counts = Counter(draws(LOGITS, 4000, temperature=temperature, top_k=top_k, top_p=top_p))
    for token, probability in enumerate(scores.softmax(1)[0].tolist()):
        assert counts[token] / 4000 == pytest.approx(probability, abs=0.025 if probability else 0)


def test_min_p_keeps_what_transformers_keeps():
    scores = MinPLogitsWarper(0.5)(None, TemperatureLogitsWarper(2.0)(None, LOGITS))
    kept = set(scores[0].isfinite().nonzero().flatten().tolist())
    assert set(draws(LOGITS, 300, temperature=2.0, min_p=0.5)) == kept == {1, 3, 5}


def test_top_p_reaches_beyond_its_first_candidates():
    drawn = draws(-torch.arange(2000.0)[None] / 1e6, 400, temperature=1.0, top_p=0.5)
    assert 950 < max(drawn) < 1001


def test_a_draw_depends_on_the_seed_and_position_alone():
    forwards = draws(LOGITS, 50, temperature=1.0, seed=7)
    sampling = SamplingParams(temperature=1.0, seed=7)
    backwards = [sample(LOGITS[0], sampling, position).id for position in reversed(range(50))]
    assert forwards == backwards[::-1]
    assert forwards != draws(LOGITS, 50, temperature=1.0, seed=8)


def test_the_random_number_for_a_seed_and_position_never_changes():
    # Workers of different versions must be able to continue each other's streams.
    assert uniform(7, 3) == 0.1846062188940475


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 1e-300},
        {"temperature": 5.0, "top_k": 1},
        {"temperature": 5.0, "top_p": 1e-9},
    ],
)
def test_each_sampling_parameter_is_greedy_at_its_extreme(settings):
    assert set(draws(LOGITS, 20, **settings)) == {1}


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_one_logit_that_is_not_finite_leaves_its_row_without_a_token(value):
    logits = torch.zeros(2, 500)
    logits[0, 77] = value
    logits[1, 77] = -torch.inf
    for settings in ({}, {"temperature": 1.0}, {"temperature": 1.0, "top_p": 0.5, "logprobs": 2}):
        sampling = SamplingParams(**settings)
        batched = sample_batch(logits, [Draw(row, sampling, 0) for row in (0, 1)])
        for tokens in ([sample(row, sampling, 0) for row in logits], batched):
            assert [token is None for token in tokens] == [True, False]


@pytest.mark.parametrize("settings", [{}, {"temperature": 1.0, "top_k": 1}])
@pytest.mark.parametrize(
    ("position", "allowed_ids", "expected"),
    [(11, None, 5), (12, None, 1), (11, [0, 1], 0), (11, [3], 3)],
    ids=["before", "after", "a grammar has another token", "a grammar has no other"],
)
def test_min_tokens_withholds_stop_tokens_unless_nothing_else_is_left(
    settings, position, allowed_ids, expected
):
    sampling = SamplingParams(**settings, answer_start=10, min_tokens=2, withheld_token_ids=[1, 3])
    allowed = allowed_ids and torch.isin(torch.arange(6), torch.tensor(allowed_ids))
    assert sample(LOGITS[0], sampling, position, allowed=allowed).id == expected
    draw = Draw(0, sampling, position, allowed=allowed_ids and allowed.numpy())
    tokens = sample_batch(LOGITS, [Draw(0, SamplingParams(), 0), draw])
    assert [token.id for token in tokens] == [1, expected]


def test_logprobs_are_the_models_own_whatever_the_temperature():
    token = sample(LOGITS[0], SamplingParams(temperature=9.0, logprobs=2), 0)
    expected = LOGITS.log_softmax(1)[0].tolist()
    assert token.logprob == pytest.approx(expected[token.id])
    assert [(top.id, top.logprob) for top in token.top] == [(1, expected[1]), (3, expected[3])]
    assert not sample(LOGITS[0], SamplingParams(), 0).HasField("logprob")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("top_p", 0),
        ("top_p", 1.5),
        ("logprobs", 21),
    ],
)
def test_an_invalid_sampling_parameter_is_named_in_the_error(field, value):
    with pytest.raises(RequestError) as raised:
        SamplingParams(**{field: value})
    assert raised.value.field == field
