"""Workers whose ranks are on two hosts, each a network namespace, started as an operator would."""

import contextlib
import shutil
import signal

import psutil
import pytest

from tests.support import tiny
from tests.support.hosts import SWITCH, hosts
from tests.support.processes import Cluster, events, eventually, freeze, has_ended, streamed_ids
from tests.support.ranks import process_of_rank

pytestmark = [pytest.mark.slow, pytest.mark.timeout(500)]

DEP4 = {"tp_size": 4, "dp_size": 4, "ep_size": 4, "enable_dp_attention": True}
PROMPTS = [tiny.prompt_of(length) for length in (1, 20, 48, 49, 300, 7, 90, 130)]
SECRET = {"PDMESH_CLUSTER_TOKEN": "secret"}


@pytest.fixture(scope="module")
def two_hosts():
    with hosts(2) as both:
        yield both


def start_mesh(cluster, **gateway):
    cluster.bootstrap(host=SWITCH, lease_s=60, env=SECRET)
    cluster.gateway(env=SECRET, heartbeat_timeout_s=10, **gateway)


def start_node(cluster, two_hosts, name, node_rank, **settings):
    shared = {"host": "0.0.0.0", "nnodes": 2, "dist_init_addr": two_hosts[0].address}
    program = two_hosts[node_rank].program
    return cluster.worker(
        name, program=program, env=SECRET, node_rank=node_rank, **shared | settings
    )


def start_nodes(cluster, two_hosts, name, **settings):
    return [start_node(cluster, two_hosts, name, node_rank, **settings) for node_rank in (0, 1)]


def test_a_dep4_decode_worker_on_two_hosts_gives_transformers_tokens(checkpoint, two_hosts):
    folder = checkpoint("qwen3_5_moe")
    reference = tiny.Reference(folder)
    with Cluster(folder) as cluster:
        start_mesh(cluster)
        cluster.worker("prefill-0", host=SWITCH, env=SECRET)
        options = {"overlap_scheduling": True, "kv_checksum": True, "heartbeat_timeout_s": 10}
        first, other = start_nodes(cluster, two_hosts, "decode-0", **DEP4, **options)
        cluster.await_paired("decode-0", "prefill-0")
        expected = [reference.greedy(prompt, 16) for prompt in PROMPTS]
        assert cluster.tokens_at_once(PROMPTS, 16) == expected
        # A lone request goes to each replica in turn, so each host's ranks read KV and sample.
        penalised = {"frequency_penalty": 1.5, "logit_bias": {"9": 2}}
        answers = [cluster.tokens(PROMPTS[1], 12, **penalised) for _ in range(4)]
        assert answers == [answers[0]] * 4
        cluster.await_idle()
        decode = cluster.workers()["decode-0"]
        assert decode["num_replicas"] == 4
        assert decode["prompt_tokens_computed"] == decode["handoffs_failed"] == 0

        ranks = [psutil.Process(node.popen.pid) for node in (first, other)]
        ranks += [process_of_rank(first.popen.pid, 1), process_of_rank(other.popen.pid, 3)]
        freeze(ranks[3].pid)
        assert (first.wait(), other.wait()) == (1, 1)
        assert "node 1 has stopped: decode-0/rank-3 is frozen" in first.output
        eventually(lambda: all(map(has_ended, ranks)), timeout_s=10)


def test_a_prefill_worker_on_two_hosts_stages_its_heads_and_switches_roles(
    model, reference, two_hosts
):
    with Cluster(model) as cluster:
        start_mesh(cluster, local_prefill="fallback")
        start_nodes(cluster, two_hosts, "prefill-0", tp_size=2, kv_staging="always")
        cluster.worker("decode-0", host=SWITCH, env=SECRET, kv_checksum=True)
        cluster.await_paired("decode-0", "prefill-0")
        assert cluster.tokens(PROMPTS[4], 8) == reference.greedy(PROMPTS[4], 8)
        assert cluster.workers()["decode-0"]["prompt_tokens_computed"] == 0
        switched = cluster.post("/switch", worker="prefill-0", role="decode")
        assert switched.status_code == 200, switched.text
        expected = [reference.greedy(prompt, 8) for prompt in PROMPTS]
        assert cluster.tokens_at_once(PROMPTS, 8) == expected


@pytest.fixture
def aggregated(model, two_hosts):
    """Yields a mesh, and the two nodes of its one TP2 worker."""
    with Cluster(model) as cluster:
        start_mesh(cluster, local_prefill="fallback")
        nodes = start_nodes(cluster, two_hosts, "decode-0", tp_size=2)
        eventually(cluster.is_ready)
        yield cluster, nodes


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_nodes_death_or_freeze_ends_the_other_node(aggregated, victim, fault):
    _, nodes = aggregated
    nodes[victim].send(fault)
    survivor = nodes[1 - victim]
    assert survivor.popen.wait(15) == 1
    assert f"node {victim} has died or doesn't answer" in survivor.output
    nodes[victim].send(signal.SIGCONT)
    assert nodes[victim].wait() != 0


def test_sigterm_on_the_second_node_lets_the_workers_requests_finish(aggregated):
    cluster, nodes = aggregated
    expected = cluster.tokens(PROMPTS[1], 100)
    stream = events(cluster.request(PROMPTS[1], 100, stream=True))
    begun = [next(stream)]
    nodes[1].send(signal.SIGTERM)
    assert streamed_ids([*begun, *stream]) == expected
    assert [node.wait() for node in nodes] == [0, 0]


def test_a_node_with_other_weights_at_the_same_path_stops_the_worker(model, two_hosts, tmp_path):
    folders = [tmp_path / name for name in ("first", "second")]
    shutil.copytree(model, folders[0] / "model")
    tiny.save_model(folders[1] / "model", attention_bias=True)
    with Cluster("./model") as cluster:
        cluster.bootstrap(host=SWITCH, env=SECRET)
        nodes = []
        for node_rank, folder in enumerate(folders):
            with contextlib.chdir(folder):
                nodes.append(start_node(cluster, two_hosts, "decode-0", node_rank, tp_size=2))
        assert [node.wait() for node in nodes] == [2, 2]
        for node in nodes:
            assert "node 1 has other files than node 0 for --model ./model" in node.output
