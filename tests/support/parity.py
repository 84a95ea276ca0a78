"""The check that a mesh says what transformers says, with every prompt really handed over."""

from pdmesh.transport.available import rdma_ports


def check_parity(mesh, reference, transport, prompts, count):
    expected = [reference.greedy(prompt, count) for prompt in prompts]
    assert [mesh.tokens(prompt, count) for prompt in prompts] == expected
    assert mesh.tokens_at_once(prompts, count) == expected

    mesh.await_idle()
    prefill, decode = mesh.workers()["prefill-0"], mesh.workers()["decode-0"]
    pages = sum(-(-len(prompt) // decode["page_size"]) for prompt in prompts)
    page_bytes = decode["kv_item_len"] * 2 * reference.model.config.num_hidden_layers
    assert decode["prompt_tokens_computed"] == decode["handoffs_failed"] == 0
    assert prefill["prompt_tokens_computed"] == 2 * sum(map(len, prompts))
    assert decode["kv_bytes_received"] == 2 * pages * page_bytes
    if transport == "mooncake" and not rdma_ports():
        assert "no active RDMA device: using mooncake_tcp" in mesh.output
        assert decode["fallbacks"] == {"transport": 1}
        transport = "mooncake_tcp"
    assert [pair["transport"] for pair in decode["pairings"]] == [transport]
