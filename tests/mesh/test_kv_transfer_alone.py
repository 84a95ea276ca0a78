"""kv_transfer between two processes that have plain tensors, and no engine, model or worker."""

import sys

import pytest
import torch

from tests.support import tensor_peer
from tests.support.needs import DISTINCT_TRANSPORTS, need_transport, quick
from tests.support.processes import Process
from tests.support.tensor_peer import FIRST_TOKEN, NUM_TOKENS, PAGES

UNTOUCHED = 9.0


@pytest.mark.parametrize("transport", quick(DISTINCT_TRANSPORTS, "nixl"))
def test_kv_crosses_between_plain_tensors_and_is_converted(tmp_path, transport):
    need_transport(transport)
    # Prefill's cache is [page, layer, K or V, token, head, dim]. Decode's has heads before tokens.
    source = torch.randn(8, 3, 2, 4, 2, 8)
    torch.save(source, tmp_path / "prefill.pt")
    empty = torch.full((7, 3, 2, 2, 6, 8), UNTOUCHED, dtype=torch.bfloat16)
    torch.save(empty, tmp_path / "decode.pt")

    def start(role):
        return Process([sys.executable, tensor_peer.__file__, role, tmp_path, transport])

    with start("prefill") as prefill:
        prefill.expect("serving")
        with start("decode") as decode:
            assert decode.wait() == 0
            assert f"first token {FIRST_TOKEN}" in decode.output
            for process in (prefill, decode):
                packages = set(process.expect("loaded: (.*)\n")[1].split())
                assert "kv_transfer" in packages
                assert not packages & {
                    "engine",
                    "models",
                    "layers",
                    "kernels",
                    "worker",
                    "services",
                }

    destination = torch.load(tmp_path / "decode.pt")
    sent = source[PAGES["prefill"]].permute(0, 3, 1, 2, 4, 5).flatten(0, 1)
    received = destination[PAGES["decode"]].permute(0, 4, 1, 2, 3, 5).flatten(0, 1)
    assert torch.equal(received[:NUM_TOKENS], sent[:NUM_TOKENS].bfloat16())
    other_pages = [page for page in range(len(destination)) if page not in PAGES["decode"]]
    assert (destination[other_pages] == UNTOUCHED).all()
