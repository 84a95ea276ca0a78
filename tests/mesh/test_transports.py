"""The conformance suite: what every transport must do, between real processes."""

import json
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.support.needs import TRANSPORTS, need_transport
from tests.support.processes import freeze

SCRIPT = Path(__file__).parents[1] / "support/endpoint.py"
SIZES = [32 << 20, 1 << 16]
EVERYTHING = [(0, 0, [(at, at, 1 << 20) for at in range(0, SIZES[0], 1 << 20)])]
PORTS = (21000, 21060)


class End:
    def __init__(self, transport, folder, env=None, ports=None):
        paths = [str(folder / f"region-{index}") for index in range(len(SIZES))]
        self.memory = [np.memmap(p, mode="w+", shape=n) for p, n in zip(paths, SIZES, strict=True)]
        variables = [f"{key}={value}" for key, value in (env or {}).items()]
        command = ["env", *variables, sys.executable, SCRIPT, json.dumps([transport, paths, ports])]
        self.process = subprocess.Popen(command, stdin=-1, stdout=-1, text=True, bufsize=1)

    def __call__(self, *command):
        print(json.dumps(command), file=self.process.stdin)
        return json.loads(self.process.stdout.readline())

    def fill(self, seed):
        for region in self.memory:
            region[:] = np.random.default_rng(seed).integers(1, 256, len(region), np.uint8)

    def read(self, link, plan):
        return self("outcome", self("start", link, plan), 60)

    @contextmanager
    def frozen(self):
        freeze(self.process.pid)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.communicate()


class Bench(ExitStack):
    def __init__(self, variant, folders):
        super().__init__()
        self.transport, self.folders = variant.removesuffix("-over-tcp"), folders
        need_transport(self.transport)
        # On one host NIXL copies directly, which a frozen peer can't delay.
        self.copies_directly = variant == "nixl"
        self.env = {"UCX_TLS": "tcp"} if variant == "nixl-over-tcp" else {}

    def end(self, env=None, ports=None):
        end = End(self.transport, self.folders.mktemp("end"), self.env | (env or {}), ports)
        self.callback(end.kill)
        return end


@pytest.fixture(scope="module", params=[*TRANSPORTS, "nixl-over-tcp"])
def bench(request, tmp_path_factory):
    with Bench(request.param, tmp_path_factory) as bench:
        bench.source, bench.reader = bench.end(ports=PORTS), bench.end()
        bench.source.fill(0)
        bench.link = bench.reader("link", bench.source("endpoint"))
        yield bench


@pytest.fixture
def reader(bench):
    for region in bench.reader.memory:
        region[:] = 0
    return bench.reader


def test_a_read_writes_its_ranges_and_no_other_byte(bench, reader):
    plan = [
        (0, 0, [(5, 7 << 20, (3 << 20) + 1), (SIZES[0] - 1, 0, 1), (5, SIZES[0] - 4096, 4096)]),
        (0, 1, [(1 << 20, 3, 1000)]),
        (1, 1, []),
        (1, 0, [(0, 100, SIZES[1])]),
    ]
    assert reader.read(bench.link, plan) == "done"
    expected = [np.zeros(size, np.uint8) for size in SIZES]
    for remote, local, rows in plan:
        for at, to, length in rows:
            expected[local][to : to + length] = bench.source.memory[remote][at : at + length]
    assert all(map(np.array_equal, reader.memory, expected))


def test_thousands_of_ranges_go_in_one_read(bench, reader):
    order = np.random.default_rng(1).permutation(5000).tolist()
    rows = [(at * 512, to * 512, 512) for to, at in enumerate(order)]
    assert reader.read(bench.link, [(0, 0, rows)]) == "done"
    found, source = (end.memory[0].reshape(-1, 512) for end in (reader, bench.source))
    assert np.array_equal(found[:5000], source[order])


def test_done_means_that_the_bytes_have_arrived(bench, reader):
    size = 1 << 18
    for turn in range(200):
        assert reader.read(bench.link, [(0, 0, [(turn, 0, size)])]) == "done"
        assert np.array_equal(reader.memory[0][:size], bench.source.memory[0][turn : turn + size])


@pytest.mark.parametrize(
    ("bad", "side"),
    [
        ((1, 0, [(SIZES[1] - 1, 0, 2)]), "remote"),
        ((0, 1, [(0, SIZES[1] - 1, 2)]), "local"),
        ((0, 0, [(-1, 0, 2)]), "remote"),
        ((0, 0, [(2**63 - 1, 0, 2**63 - 1)]), "remote"),
        ((2, 0, [(0, 0, 1)]), "remote"),
    ],
)
def test_a_range_outside_either_region_stops_the_whole_read(bench, reader, bad, side):
    assert f"{side} region" in reader.read(bench.link, [(0, 0, [(0, 0, 64)]), bad])
    assert not any(region.any() for region in reader.memory)
    assert reader.read(bench.link, [(0, 0, [(0, 0, 64)])]) == "done"


def test_closing_one_link_leaves_another_to_the_same_peer_working(bench, reader):
    second, plan = reader("link", bench.source("endpoint")), [(0, 0, [(0, 0, 64)])]
    assert reader.read(bench.link, plan) == reader.read(second, plan) == "done"
    reader("close", second)
    assert reader.read(second, plan) == "failed: the link is closed"
    assert reader.read(bench.link, plan) == "done"


def test_it_listens_only_on_the_ports_that_it_was_given(bench):
    connections = psutil.Process(bench.source.process.pid).net_connections()
    listeners = [c.laddr for c in connections if c.status == psutil.CONN_LISTEN]
    assert listeners
    assert all(PORTS[0] <= listener.port < PORTS[1] for listener in listeners)
    if not bench.transport.startswith("mooncake"):
        assert all(listener.ip.endswith("127.0.0.1") for listener in listeners)


def test_a_read_from_a_frozen_peer_stays_open_until_its_bytes_land(bench, reader):
    assert reader.read(bench.link, [(1, 1, [(0, 0, 1)])]) == "done"
    with bench.source.frozen():
        read = reader("start", bench.link, EVERYTHING)
        assert bench.copies_directly or reader("outcome", read, 0.5) == "pending"
    assert reader("outcome", read, 60) == "done"
    assert np.array_equal(reader.memory[0], bench.source.memory[0])


def test_a_hung_or_dead_peer_fails_only_its_own_reads(bench, reader):
    doomed = bench.end()
    link = reader("link", doomed("endpoint"))
    assert reader.read(link, EVERYTHING) == "done"
    freeze(doomed.process.pid)
    read = reader("start", link, EVERYTHING)
    assert reader.read(bench.link, [(1, 1, [(0, 0, 64)])]) == "done"
    doomed.kill()
    assert reader("outcome", read, 60).startswith(("failed", "done")[: 1 + bench.copies_directly])
    assert reader.read(link, EVERYTHING).startswith("failed")
    assert reader.read(bench.link, EVERYTHING) == "done"
    assert np.array_equal(reader.memory[0], bench.source.memory[0])


def test_nothing_lands_after_mooncake_has_timed_out(tmp_path_factory):
    short = {"MC_TCP_STATUS_TIMEOUT_SEC": 1, "MC_TCP_PROGRESS_TIMEOUT_SEC": 1}
    with Bench("mooncake_tcp", tmp_path_factory) as bench:
        source, reader = bench.end(), bench.end(short)
        source.fill(0)
        link = reader("link", source("endpoint"))
        assert reader.read(link, [(1, 1, [(0, 0, 1)])]) == "done"
        with source.frozen():
            assert reader.read(link, [(0, 0, EVERYTHING[0][2][:10])]).startswith("failed")
        time.sleep(1)
        assert not reader.memory[0].any()
        assert reader.read(link, EVERYTHING) == "done"
