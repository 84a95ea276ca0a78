"""The check that a model fits, against what tiny models really take once they are loaded."""

import importlib.util
from collections import Counter

import pytest
import torch

from pdmesh.config.settings import DecodeSettings, PrefillSettings
from pdmesh.engine import build
from pdmesh.engine.sizing.memory import DeviceMemory, check_model_fits
from pdmesh.errors import StartupError
from pdmesh.models.loader import load_model
from tests.support import families, quantise, tiny
from tests.support.loaded import fetch
from tests.support.needs import need

CONTEXT_LENGTH = 256
PLENTY = 1 << 40


def kernels_for(settings, rank):
    if settings.attention_backend != "triton":
        return build.choose_kernels(settings, rank, Counter())[0]
    need(importlib.util.find_spec("triton"), "the triton package")
    from pdmesh.kernels.gpu.kernels import TritonKernels

    return TritonKernels(torch.device("cpu"), torch.bfloat16)  # Storing weights needs no GPU.


def loaded_bytes(settings, spec, folder):
    """Loads each rank's part of the model, and returns the largest `weight_bytes`."""
    sizes = []
    for rank in range(settings.tensor_parallel_size):
        kernels = kernels_for(settings, rank)
        load_model(
            folder,
            spec,
            kernels,
            kernels.attention,
            build.choose_parallel(settings, spec, rank),
            build.choose_context(settings, spec),
            weight_dtype=settings.weight_dtype,
            drafts=isinstance(settings, DecodeSettings),
        )
        sizes.append(kernels.weight_bytes)
    return max(sizes)


def assert_the_check_is_tight(folder, role=DecodeSettings, share=0.99, **given):
    """The model is accepted with room for its loaded weights, and refused with `share` of that."""
    defaults = {"device": "cpu", "attention_backend": "torch", "context_length": CONTEXT_LENGTH}
    settings = role(**defaults | given)
    folder, spec = fetch(folder, model_impl=settings.model_impl)
    spec = build.choose_spec(settings, spec)
    needed = loaded_bytes(settings, spec, folder)
    check_model_fits(settings, spec, folder, DeviceMemory(PLENTY, needed + 1), 1)
    with pytest.raises(StartupError, match="the model doesn't fit"):
        check_model_fits(settings, spec, folder, DeviceMemory(PLENTY, int(share * needed)), 1)


@pytest.mark.parametrize("weight_dtype", ["auto", "int8"])
@pytest.mark.parametrize("name", families.FAMILIES)
def test_the_fit_check_follows_each_familys_loaded_weights(checkpoint, name, weight_dtype):
    assert_the_check_is_tight(checkpoint(name), weight_dtype=weight_dtype)
    # The native kernels pad rows to panels of 32, which is much of a tiny model.
    assert_the_check_is_tight(
        checkpoint(name), share=0.8, weight_dtype=weight_dtype, attention_backend="auto"
    )


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"weight_dtype": "int8"},
        {"weight_dtype": "int4"},
        {"weight_dtype": "int4", "activation_dtype": "int8", "attention_backend": "auto"},
        {"dtype": "bfloat16"},
        {"dtype": "bfloat16", "attention_backend": "auto"},
        {"dtype": "bfloat16", "attention_backend": "triton"},
        {"context_length": None},
    ],
    ids=str,
)
def test_the_fit_check_follows_the_settings_of_a_float32_model(tmp_path, is_tied, settings):
    folder = tiny.save_model(tmp_path, dtype=torch.float32, tie_word_embeddings=is_tied)
    is_padded = settings.get("attention_backend") == "auto"
    assert_the_check_is_tight(folder, share=0.9 if is_padded else 0.99, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"weight_dtype": "int8"},
        {"dtype": "bfloat16"},
        {"dtype": "bfloat16", "attention_backend": "auto"},
    ],
    ids=str,
)
def test_the_fit_check_follows_a_model_that_transformers_builds(checkpoint, settings):
    folder = checkpoint("granite_moe")
    assert_the_check_is_tight(folder, share=0.9, model_impl="transformers", **settings)


@pytest.mark.parametrize("form", quantise.FORMATS)
@pytest.mark.parametrize("name", ["qwen3_5_moe", "deepseek"])
def test_the_fit_check_follows_a_quantised_checkpoint(checkpoint, tmp_path, name, form):
    folder, _ = quantise.save(checkpoint(name), tmp_path, form)
    for weight_dtype in ("auto", "int8"):
        assert_the_check_is_tight(folder, weight_dtype=weight_dtype)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "mimo", "deepseek"])
def test_the_fit_check_counts_as_much_of_an_mtp_head_as_a_role_loads(checkpoint, name):
    assert_the_check_is_tight(checkpoint(name), speculative_algorithm="nextn")
    assert_the_check_is_tight(checkpoint(name), PrefillSettings)


@pytest.mark.parametrize(
    "parallelism",
    [
        {"tensor_parallel_size": 4},
        {"tensor_parallel_size": 2, "expert_parallel_size": 2},
        {"tensor_parallel_size": 2, "data_parallel_size": 2, "enable_dp_attention": True},
    ],
    ids=["tp4", "ep2", "dp attention"],
)
@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek"])
def test_the_fit_check_counts_what_ranks_copy_and_what_they_split(checkpoint, name, parallelism):
    assert_the_check_is_tight(checkpoint(name), **parallelism)
    # A matrix that is split by columns has its scales on every rank, which the check leaves out.
    assert_the_check_is_tight(checkpoint(name), share=0.85, weight_dtype="int8", **parallelism)


def test_with_device_auto_a_hosts_memory_means_float32_and_a_gpus_bfloat16(tmp_path):
    folder, spec = fetch(tiny.save_model(tmp_path, dtype=torch.float32))
    settings = DecodeSettings(device="auto")
    on_gpu = loaded_bytes(DecodeSettings(attention_backend="triton"), spec, folder)
    check_model_fits(settings, spec, folder, DeviceMemory(PLENTY, on_gpu + 1), 1)
    host = DeviceMemory(PLENTY, int(1.99 * on_gpu), is_host=True)
    with pytest.raises(StartupError, match="the model doesn't fit"):
        check_model_fits(settings, spec, folder, host, 1)


def test_a_model_that_cannot_fit_is_refused_with_the_arithmetic(checkpoint):
    folder, spec = fetch(checkpoint("qwen3_moe"))
    small = DeviceMemory(300_000, 300_000)
    one_rank = DecodeSettings(context_length=CONTEXT_LENGTH)
    two_ranks = DecodeSettings(context_length=CONTEXT_LENGTH, tensor_parallel_size=2)
    with pytest.raises(StartupError, match=r"0.2 MiB of weights / 1 \+ 0.1 MiB of experts / 1 = "):
        check_model_fits(one_rank, spec, folder, small, 1)
    check_model_fits(two_ranks, spec, folder, small, 1)
    with pytest.raises(StartupError, match=r"0\.3 MiB that are free / 2"):
        check_model_fits(two_ranks, spec, folder, small, 2)
