"""Loads a model on the Triton kernels, and makes the input of its steps."""

from pdmesh.engine.scheduler.steps import SequenceInput
from pdmesh.kv.spans import TokenSpan
from pdmesh.kv.views import dtype_name
from tests.support.loaded import Loaded

LARGE_FAMILIES = ["qwen3_5_moe", "mimo", "deepseek"]


def on_triton(folder, device, dtype="float32", **settings):
    return Loaded(
        folder, device=str(device), dtype=dtype_name(dtype), attention_backend="triton", **settings
    )


def sequence_input(loaded, index, start, token_ids, sampling, **options):
    first_page = 4 * (index % 64)
    pages = loaded.page_table(range(first_page, first_page + 4))
    span = TokenSpan(start, start + len(token_ids), pages, is_prompt=start == 0)
    return SequenceInput(span, token_ids, sampling, 0, 0, key=index, **options)
