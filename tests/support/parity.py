"""The check that a mesh says what transformers says, with every prompt really handed over."""

from pdmesh.transport.available import rdma_ports


def check_parity(mesh, reference, transport, prompts, count, windows=None):
    expected = [reference.greedy(prompt, count) for prompt in prompts]
    assert [mesh.tokens(prompt, count) for prompt in prompts] == expected
    mesh.post("/flush_cache")
    assert mesh.tokens_at_once(prompts, count) == expected

    mesh.await_idle()
    prefill, decode = mesh.workers()["prefill-0"], mesh.workers()["decode-0"]
    size, windows = decode["page_size"], windows or [0] * reference.model.config.num_hidden_layers
    pages = sum(  # Of one layer each.
        -(-length // size) - max(0, length + 1 - (window or length + 1)) // size
        for length in map(len, prompts)
        for window in windows
    )
    assert decode["prompt_tokens_computed"] == decode["handoffs_failed"] == 0
    assert prefill["prompt_tokens_computed"] == 2 * sum(map(len, prompts))
    assert decode["kv_bytes_received"] == 2 * pages * 2 * decode["kv_item_len"]
    if transport == "mooncake" and not rdma_ports():
        assert "no active RDMA device: using mooncake_tcp" in mesh.output
        assert decode["fallbacks"] == {"transport": 1}
        transport = "mooncake_tcp"
    assert [pair["transport"] for pair in decode["pairings"]] == [transport]
