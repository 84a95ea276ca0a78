"""Narrower arithmetic through real workers."""

import pytest

from tests.support import tiny

BFLOAT16 = {"dtype": "bfloat16"}
IN_INTEGERS = BFLOAT16 | {"weight_dtype": "int4", "activation_dtype": "int8"}
PROMPTS = [tiny.prompt_of(length, length) for length in (70, 33)]


@pytest.mark.parametrize(
    ("name", "settings"), [("qwen3_5_moe", BFLOAT16), ("granite_moe", IN_INTEGERS)]
)
async def test_a_handoff_and_draft_tokens_change_no_bit(pair, checkpoint, caplog, name, settings):
    async with pair(checkpoint(name), None, settings) as alone:
        expected = [(await alone.answers([prompt], 12))[0] for prompt in PROMPTS]
    prefill = settings | {"chunked_prefill_size": 30, "page_size": 8, "kv_layout": "hnd"}
    decode = settings | {"speculative_algorithm": "ngram"}
    async with pair(checkpoint(name), prefill, decode) as mesh:
        assert await mesh.answers(PROMPTS, 12) == expected
        info = mesh.decode.info
    assert info.kernels.startswith("native")
    assert {key: getattr(info.fingerprint, key) for key in settings} == settings
    assert "set --dtype alike" not in caplog.text


async def test_workers_that_compute_in_different_types_pair_with_a_warning(
    pair, checkpoint, caplog
):
    async with pair(checkpoint("qwen3_5"), BFLOAT16, {}) as mesh:
        (answer,) = await mesh.answers(PROMPTS[:1], 4)
        await mesh.at_baseline()
    assert len(answer) == 4
    assert "prefill computes in bfloat16 and this worker in float32" in caplog.text
