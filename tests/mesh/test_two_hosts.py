"""Runs prefill on a second host: a network namespace linked only to this one."""

import subprocess

import psutil
import pytest

from tests.support import tiny
from tests.support.hosts import WITH_OWN_SYSFS, need_own_network
from tests.support.needs import DISTINCT_TRANSPORTS, need_transport, quick
from tests.support.processes import PDMESH, Process

HERE = "10.77.0.1"
THERE = "10.77.0.2"
ON_THIS_HOST = [*WITH_OWN_SYSFS, *PDMESH]


@pytest.fixture(scope="module")
def on_other_host():
    need_own_network()
    with Process(["unshare", "--net", "sh", "-c", "echo made; exec sleep 600"]) as holder:
        holder.expect("made")
        enter = ["nsenter", f"--net=/proc/{holder.popen.pid}/ns/net"]
        for prefix, command in [
            ([], f"link add near type veth peer name far netns {holder.popen.pid}"),
            ([], f"address add {HERE}/30 dev near"),
            ([], "link set near up"),
            (enter, f"address add {THERE}/30 dev far"),
            (enter, "link set far up"),
            (enter, "link set lo up"),
        ]:
            subprocess.run([*prefix, "ip", *command.split()], check=True)
        yield [*enter, *ON_THIS_HOST]
        subprocess.run(["ip", "link", "delete", "near"], check=True)


@pytest.mark.parametrize("transport", quick(DISTINCT_TRANSPORTS, "nixl"))
def test_kv_pages_cross_the_network_between_two_hosts(cluster, reference, on_other_host, transport):
    need_transport(transport)
    cluster.bootstrap(host=HERE)
    cluster.gateway()
    # Unless it is held to TCP, UCX sees that the two workers share a kernel and copies directly.
    common = {"transport": transport, "env": {"UCX_TLS": "tcp"}}
    cluster.worker("prefill-0", program=on_other_host, host="0.0.0.0", **common)
    cluster.worker("decode-0", program=ON_THIS_HOST, host=HERE, **common)
    cluster.await_paired("decode-0", "prefill-0")
    before = psutil.net_io_counters(pernic=True)["near"].bytes_recv
    prompt = tiny.prompt_of(2000)
    assert cluster.tokens(prompt, 20) == reference.greedy(prompt, 20)
    crossed = psutil.net_io_counters(pernic=True)["near"].bytes_recv - before
    workers = cluster.workers()
    assert workers["prefill-0"]["address"].startswith(THERE)
    assert crossed > workers["decode-0"]["kv_bytes_received"] > 1_000_000


def test_loopback_is_not_advertised_to_another_host(cluster, on_other_host):
    cluster.bootstrap(host=HERE)
    worker = cluster.worker("prefill-0", program=on_other_host)
    assert worker.wait() == 2
    assert "is on another host, where 127.0.0.1 doesn't reach this worker" in worker.output
