"""Whole steps of each family on the Triton kernels, against transformers."""

import pytest
import torch

from pdmesh.engine.runner.graphs import graph_obstacle
from pdmesh.kv.views import dtype_name
from tests.gpu.steps import on_triton
from tests.support import architectures, quantise, tiny
from tests.support.families import FAMILIES
from tests.support.loaded import Loaded
from tests.support.needs import quick
from tests.support.non_finite import check_steps_beside_and_after_nan, with_nan_embedding


@pytest.mark.parametrize("name", quick(FAMILIES, "mimo"))
def test_each_family_matches_transformers(checkpoint, device, name):
    tokens = tiny.prompt_of(19)
    ends = [17, 18, 19]
    expected = tiny.Reference(checkpoint(name)).logits(tokens)[16:]
    found = on_triton(checkpoint(name), device).logits([tokens], ends)
    torch.testing.assert_close(found.cpu(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("backend", quick(["triton", "torch"], "torch"))
@pytest.mark.parametrize("name", quick(FAMILIES, "qwen3_moe"))
def test_each_family_stays_close_to_transformers_in_half_precision(
    checkpoint, device, half, name, backend
):
    tokens = tiny.prompt_of(19)
    expected = tiny.Reference(checkpoint(name)).logits(tokens)[16:]
    settings = {"device": str(device), "dtype": dtype_name(half), "attention_backend": backend}
    found = Loaded(checkpoint(name), **settings).logits([tokens], [17, 18, 19]).cpu()
    # Rounding can swap two experts whose scores are close, which changes that token's logits.
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < 20 * torch.finfo(half).eps


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "form"),
    [("qwen3_5_moe", "nvfp4-modelopt"), ("deepseek", "fp8-blocks"), ("mimo", "fp8-rows")],
)
def test_a_quantised_checkpoint_matches_the_floats_that_it_stands_for(
    checkpoint, tmp_path, device, name, form
):
    quantised, floats = quantise.save(checkpoint(name), tmp_path, form)
    tokens = tiny.prompt_of(10)
    expected = tiny.Reference(floats).logits(tokens)[8:]
    found = on_triton(quantised, device).logits([tokens], [9, 10])
    torch.testing.assert_close(found.cpu(), expected, atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss", "phi3", "olmo3", "olmoe"])
def test_a_model_that_transformers_builds_matches_its_plain_forward_pass(
    tmp_path, device, model_type
):
    folder = architectures.save(tmp_path, model_type)
    tokens = tiny.prompt_of(19)
    expected = architectures.PlainReference(folder).logits(tokens)[16:]
    loaded = on_triton(folder, device)
    found = loaded.logits([tokens], [17, 18, 19])
    torch.testing.assert_close(found.cpu(), expected, atol=1e-3, rtol=0)
    assert "transformers" in graph_obstacle(loaded.spec, loaded.kernels, loaded.kernels)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter uses numpy.
def test_nan_reaches_neither_its_batch_nor_the_next_user_of_its_pages(tmp_path, device):
    folder = tiny.save_model(tmp_path / "clean", num_hidden_layers=1)
    loaded = on_triton(with_nan_embedding(folder, tmp_path / "spoiled"), device)
    check_steps_beside_and_after_nan(loaded, batched_sampling=True)
