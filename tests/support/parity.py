"""Checks that a mesh generates transformers' tokens, and that every prompt was handed off."""

import math

from pdmesh.kv_transfer.transport.rdma import rdma_ports


def _pages_transferred(prompt_length, window, page_size):
    """Returns the pages of one layer that a handoff moves. A `window` of 0 is full attention."""
    num_pages = math.ceil(prompt_length / page_size)
    if not window:
        return num_pages
    first_needed_token = max(0, prompt_length + 1 - window)
    return num_pages - first_needed_token // page_size


def check_parity(mesh, reference, transport, prompts, count, windows=None):
    expected = [reference.greedy(prompt, count) for prompt in prompts]
    assert [mesh.tokens(prompt, count) for prompt in prompts] == expected
    mesh.post("/flush_cache")
    assert mesh.tokens_at_once(prompts, count) == expected

    mesh.await_idle()
    prefill = mesh.workers()["prefill-0"]
    decode = mesh.workers()["decode-0"]
    windows = windows or [0] * reference.model.config.num_hidden_layers
    pages = sum(
        _pages_transferred(len(prompt), window, decode["page_size"])
        for prompt in prompts
        for window in windows
    )
    assert decode["prompt_tokens_computed"] == decode["handoffs_failed"] == 0
    assert prefill["prompt_tokens_computed"] == 2 * sum(map(len, prompts))
    # Each prompt was sent twice, and each page has K and V.
    assert decode["kv_bytes_received"] == 2 * pages * 2 * decode["kv_item_len"]
    if transport == "mooncake" and not rdma_ports():
        assert "no active RDMA device: using mooncake_tcp" in mesh.output
        assert decode["fallbacks"] == {"transport": 1}
        transport = "mooncake_tcp"
    assert [pair["transport"] for pair in decode["pairings"]] == [transport]
