"""Fitting costs to measurements."""

import pytest

from pdmesh.kv.spans import TokenSpan
from pdmesh.simulator.calibration.fit import fit_line, fit_step_model
from pdmesh.simulator.step_model import StepShape


def shape(decode_rows, prompt_tokens, context):
    spans = [TokenSpan(context, context + 1, [], is_prompt=False)] * decode_rows
    if prompt_tokens:
        spans.append(TokenSpan(context, context + prompt_tokens, [], is_prompt=True))
    return StepShape.of(spans)


def roofline_s(step):
    """Up to eight rows cost no more than reading the weights."""
    attention_s = 3e-6 * step.context_tokens + 4e-7 * step.prompt_pairs
    return 1e-3 * max(8, step.rows) + 2e-4 * step.sequences + attention_s


def test_a_fitted_model_predicts_steps_that_were_not_measured():
    measured = [shape(rows, 0, 128) for rows in (1, 2, 4, 8, 16, 32)]
    measured += [shape(0, tokens, 0) for tokens in (4, 16, 64, 128, 256)]
    measured += [shape(4, 0, 1024), shape(0, 256, 1024)]
    model = fit_step_model({step: roofline_s(step) for step in measured})
    for step in (shape(5, 0, 3000), shape(11, 70, 500), shape(40, 900, 2000)):
        assert model.duration_s(step) == pytest.approx(roofline_s(step), rel=1e-3)


def test_a_prompts_pairs_count_each_token_with_itself_and_all_before_it():
    assert shape(2, 3, 10) == StepShape(5, 3, 11 + 11 + 13, 11 + 12 + 13, 2)


def test_noise_cannot_make_a_cost_negative():
    line = fit_line([(16, 0.0051), (256, 0.0049)])
    assert (line.fixed_s, line.each_s) == (pytest.approx(0.005, rel=0.01), 0)
