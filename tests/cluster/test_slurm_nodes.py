"""Runs a worker on two nodes of a real Slurm, each in a network namespace."""

import os

import psutil
import pytest

from tests.support import tiny
from tests.support.hosts import SWITCH, hosts
from tests.support.processes import Client, eventually, freeze, has_ended
from tests.support.slurm import need_slurm, render, running_slurm, serving_job

RECIPE = """\
version: 1
resources: {nodes: 2}
workers: {transport: grpc}
gateway: {heartbeat_timeout_s: 10}
prefill: {count: 1}
decode: {tp_size: 4, dp_size: 4, ep_size: 4, enable_dp_attention: true, nnodes: 2}
"""
PROMPTS = [tiny.prompt_of(length) for length in (1, 20, 48, 49, 300, 7, 90, 130)]


def node_of_decode(folder, node_rank):
    def is_it(process):
        words = {"pdmesh.services.decode", f"--node-rank={node_rank}"}
        return words <= set(process.info["cmdline"] or ()) and process.info["cwd"] == str(folder)

    (process,) = filter(is_it, psutil.process_iter(["cmdline", "cwd"]))
    return process


@pytest.mark.timeout(600)
def test_a_dep4_worker_spans_two_slurm_nodes_and_restarts_when_one_freezes(checkpoint, tmp_path):
    need_slurm()
    model = checkpoint("qwen3_5_moe")
    reference = tiny.Reference(model)
    expected = [reference.greedy(prompt, 16) for prompt in PROMPTS]
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    render(tmp_path / "recipe.yaml", model, tmp_path)
    with (
        hosts(2) as both,
        running_slurm(SWITCH, {host.address: host.enter_network for host in both}),
        serving_job(tmp_path),
    ):
        mesh = Client(f"http://{both[0].address}:8000")
        assert mesh.tokens_at_once(PROMPTS, 16) == expected
        assert mesh.workers()["decode-0"]["prompt_tokens_computed"] == 0
        nodes = [node_of_decode(tmp_path, node_rank) for node_rank in (0, 1)]
        assert len({os.readlink(f"/proc/{node.pid}/ns/net") for node in nodes}) == 2

        freeze(nodes[1].pid)
        eventually(lambda: all(map(has_ended, nodes)), "both nodes to end")
        eventually(lambda: not mesh.is_ready())
        eventually(mesh.is_ready, timeout_s=240)
        assert mesh.tokens_at_once(PROMPTS, 16) == expected
