"""Real workers on the Triton kernels, with their KV caches on the device."""

import pytest

from tests.support import tiny
from tests.support.needs import DISTINCT_TRANSPORTS, need_transport
from tests.support.parity import check_parity
from tests.support.processes import Up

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
    shared = {
        "device": device,
        "dtype": "float32",
        "attention_backend": "triton",
        "max_total_tokens": 4096,
    }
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
    with Up(model, workers__device=device, workers__max_total_tokens=4096) as mesh:
        choice = mesh.request(prompt, 20, logprobs=0).json()["choices"][0]
        assert {worker["kv_cache_dtype"] for worker in mesh.workers().values()} == {"bfloat16"}
    answer = choice["token_ids"]
    expected = reference.logits(prompt + answer)[99:-1].log_softmax(1)[range(20), answer]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected.tolist(), abs=0.5)
