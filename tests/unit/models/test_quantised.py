"""Whole quantised models, against transformers."""

import pytest
import torch

from tests.support import quantise, tiny
from tests.support.loaded import Loaded
from tests.support.quantise import FORMATS


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *(("qwen3_5_moe", form) for form in FORMATS),
        ("deepseek", "fp8-blocks"),
        ("deepseek", "nvfp4-modelopt"),
        ("mimo", "fp8-blocks"),
    ],
)
def test_a_quantised_model_matches_transformers_on_its_dequantised_weights(
    checkpoint, tmp_path, name, form
):
    quantised, floats = quantise.save(checkpoint(name), tmp_path, form)
    tokens = tiny.prompt_of(40)
    expected = tiny.Reference(floats).logits(tokens)[[29, 39]]
    for backend in ("auto", "torch"):
        found = Loaded(quantised, attention_backend=backend).logits([tokens], [30, 40])
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
