"""Real workers on the Triton kernels, with their KV caches on the device."""

import pytest
import torch

from pdmesh.kv.views import dtype_name
from tests.support import tiny
from tests.support.families import FAMILIES
from tests.support.needs import DISTINCT_TRANSPORTS, need_transport
from tests.support.parity import check_parity
from tests.support.processes import Up

# A mesh sizes its pools for the whole GPU, so under `--dist loadgroup` the meshes take turns.
pytestmark = [pytest.mark.xdist_group("whole_gpu"), pytest.mark.timeout(400)]

HETEROGENEOUS = {
    "decode__page_size": 8,
    "decode__kv_layout": "vectorized_5d",
    "decode__kv_checksum": True,
}


@pytest.mark.slow
@pytest.mark.parametrize("geometry", [{}, HETEROGENEOUS], ids=["direct", "staged"])
@pytest.mark.parametrize("transport", DISTINCT_TRANSPORTS)
def test_greedy_tokens_on_the_triton_kernels_equal_transformers(
    model, reference, device, transport, geometry
):
    need_transport(transport)
    shared = {"device": device, "dtype": "float32", "attention_backend": "triton"}
    settings = {f"workers__{key}": value for key, value in shared.items()} | geometry
    is_interpreted = device.type == "cpu"  # Triton's interpreter is slow.
    lengths = [1, 17] if is_interpreted else [1, 16, 17, 300, 1000]
    max_tokens = 3 if is_interpreted else 20
    with Up(model, "--transport", transport, **settings) as mesh:
        check_parity(mesh, reference, transport, list(map(tiny.prompt_of, lengths)), max_tokens)
        assert {worker["kernels"] for worker in mesh.workers().values()} == {"triton"}


def test_bfloat16_is_a_gpus_default_and_its_logprobs_stay_close_to_transformers(
    model, reference, device
):
    if device.type == "cpu":
        pytest.skip("the interpreter has no bfloat16 arithmetic")
    prompt = tiny.prompt_of(100)
    with Up(model, workers__device=device) as mesh:
        choice = mesh.request(prompt, 20, logprobs=0).json()["choices"][0]
        assert {worker["kv_cache_dtype"] for worker in mesh.workers().values()} == {"bfloat16"}
    answer = choice["token_ids"]
    expected = reference.logits(prompt + answer)[99:-1].log_softmax(1)[range(20), answer]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected.tolist(), abs=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_serves_in_half_precision_with_default_memory_settings(
    checkpoint, device, half, name
):
    """Both workers are on one device, and neither is told how much of it to take."""
    settings = {"device": device, "dtype": dtype_name(half), "attention_backend": "triton"}
    prompt = tiny.prompt_of(17)
    with Up(checkpoint(name), **{f"workers__{key}": x for key, x in settings.items()}) as mesh:
        choice = mesh.request(prompt, 5, logprobs=0).json()["choices"][0]
        assert any(worker["kv_bytes_received"] for worker in mesh.workers().values())
    answer = choice["token_ids"]
    logits = tiny.Reference(checkpoint(name)).logits(prompt + answer)[16:-1]
    expected = logits.log_softmax(1)[range(5), answer]
    errors = torch.tensor(choice["logprobs"]["token_logprobs"]) - expected
    # Rounding can swap two experts whose scores are close, which changes that token's logits.
    assert errors.abs().median() < 40 * torch.finfo(half).eps
