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
REGION_BYTES = [32 << 20, 1 << 16]
# A batch is a list of (remote region, local region, rows), and a row is a remote offset, a local
# offset and a length.
WHOLE_REGION_ROWS = [(offset, offset, 1 << 20) for offset in range(0, REGION_BYTES[0], 1 << 20)]
WHOLE_REGION = [(0, 0, WHOLE_REGION_ROWS)]
PORTS = (21000, 21060)


class EndpointProcess:
    """Runs support/endpoint.py, whose regions are files that the test maps too."""

    def __init__(self, transport, folder, env=None, ports=None):
        paths = [str(folder / f"region-{index}") for index in range(len(REGION_BYTES))]
        self.memory = [
            np.memmap(path, mode="w+", shape=size)
            for path, size in zip(paths, REGION_BYTES, strict=True)
        ]
        variables = [f"{key}={value}" for key, value in (env or {}).items()]
        command = ["env", *variables, sys.executable, SCRIPT, json.dumps([transport, paths, ports])]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
        )

    def __call__(self, *command):
        print(json.dumps(command), file=self.process.stdin)
        return json.loads(self.process.stdout.readline())

    def fill(self, seed):
        for region in self.memory:
            region[:] = np.random.default_rng(seed).integers(1, 256, len(region), np.uint8)

    def read(self, link, batch):
        return self("outcome", self("start", link, batch), 60)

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


class TransportHarness(ExitStack):
    """Starts endpoints of one transport, and kills them on exit."""

    def __init__(self, variant, folders):
        super().__init__()
        self.transport = variant.removesuffix("-over-tcp")
        self.folders = folders
        need_transport(self.transport)
        # On one host NIXL copies directly, which a frozen peer can't delay.
        self.copies_directly = variant == "nixl"
        self.env = {"UCX_TLS": "tcp"} if variant == "nixl-over-tcp" else {}

    def start(self, env=None, ports=None):
        folder = self.folders.mktemp("endpoint")
        endpoint = EndpointProcess(self.transport, folder, self.env | (env or {}), ports)
        self.callback(endpoint.kill)
        return endpoint


@pytest.fixture(scope="module", params=[*TRANSPORTS, "nixl-over-tcp"])
def harness(request, tmp_path_factory):
    with TransportHarness(request.param, tmp_path_factory) as harness:
        harness.source = harness.start(ports=PORTS)
        harness.reader = harness.start()
        harness.source.fill(0)
        harness.link = harness.reader("link", harness.source("endpoint"))
        yield harness


@pytest.fixture
def reader(harness):
    for region in harness.reader.memory:
        region[:] = 0
    return harness.reader


def test_a_read_writes_its_ranges_and_no_other_byte(harness, reader):
    batch = [
        (
            0,
            0,
            [
                (5, 7 << 20, (3 << 20) + 1),
                (REGION_BYTES[0] - 1, 0, 1),
                (5, REGION_BYTES[0] - 4096, 4096),
            ],
        ),
        (0, 1, [(1 << 20, 3, 1000)]),
        (1, 1, []),
        (1, 0, [(0, 100, REGION_BYTES[1])]),
    ]
    assert reader.read(harness.link, batch) == "done"
    expected = [np.zeros(size, np.uint8) for size in REGION_BYTES]
    source = harness.source
    for remote, local, rows in batch:
        for remote_offset, local_offset, length in rows:
            data = source.memory[remote][remote_offset : remote_offset + length]
            expected[local][local_offset : local_offset + length] = data
    assert all(map(np.array_equal, reader.memory, expected))


def test_thousands_of_ranges_go_in_one_read(harness, reader):
    order = np.random.default_rng(1).permutation(5000).tolist()
    rows = [(remote * 512, local * 512, 512) for local, remote in enumerate(order)]
    assert reader.read(harness.link, [(0, 0, rows)]) == "done"
    found = reader.memory[0].reshape(-1, 512)
    source = harness.source.memory[0].reshape(-1, 512)
    assert np.array_equal(found[:5000], source[order])


def test_a_read_is_done_only_once_its_bytes_have_arrived(harness, reader):
    size = 1 << 18
    for turn in range(200):
        assert reader.read(harness.link, [(0, 0, [(turn, 0, size)])]) == "done"
        assert np.array_equal(reader.memory[0][:size], harness.source.memory[0][turn : turn + size])


@pytest.mark.parametrize(
    ("bad", "side"),
    [
        ((1, 0, [(REGION_BYTES[1] - 1, 0, 2)]), "remote"),
        ((0, 1, [(0, REGION_BYTES[1] - 1, 2)]), "local"),
        ((0, 0, [(-1, 0, 2)]), "remote"),
        ((0, 0, [(2**63 - 1, 0, 2**63 - 1)]), "remote"),
        ((2, 0, [(0, 0, 1)]), "remote"),
    ],
)
def test_a_range_outside_either_region_stops_the_whole_read(harness, reader, bad, side):
    assert f"{side} region" in reader.read(harness.link, [(0, 0, [(0, 0, 64)]), bad])
    assert not any(region.any() for region in reader.memory)
    assert reader.read(harness.link, [(0, 0, [(0, 0, 64)])]) == "done"


def test_closing_one_link_leaves_another_to_the_same_peer_working(harness, reader):
    second = reader("link", harness.source("endpoint"))
    batch = [(0, 0, [(0, 0, 64)])]
    assert reader.read(harness.link, batch) == reader.read(second, batch) == "done"
    reader("close", second)
    assert reader.read(second, batch) == "failed: the link is closed"
    assert reader.read(harness.link, batch) == "done"


def test_a_transport_listens_only_on_the_ports_that_it_was_given(harness):
    process = harness.source.process
    connections = psutil.Process(process.pid).net_connections()
    listeners = [each.laddr for each in connections if each.status == psutil.CONN_LISTEN]
    assert listeners
    assert all(PORTS[0] <= listener.port < PORTS[1] for listener in listeners)
    if not harness.transport.startswith("mooncake"):
        assert all(listener.ip.endswith("127.0.0.1") for listener in listeners)


def test_a_read_from_a_frozen_peer_stays_open_until_its_bytes_land(harness, reader):
    assert reader.read(harness.link, [(1, 1, [(0, 0, 1)])]) == "done"
    with harness.source.frozen():
        read = reader("start", harness.link, WHOLE_REGION)
        assert harness.copies_directly or reader("outcome", read, 0.5) == "pending"
    assert reader("outcome", read, 60) == "done"
    assert np.array_equal(reader.memory[0], harness.source.memory[0])


def test_a_hung_or_dead_peer_fails_only_its_own_reads(harness, reader):
    doomed = harness.start()
    link = reader("link", doomed("endpoint"))
    assert reader.read(link, WHOLE_REGION) == "done"
    freeze(doomed.process.pid)
    read = reader("start", link, WHOLE_REGION)
    assert reader.read(harness.link, [(1, 1, [(0, 0, 64)])]) == "done"
    doomed.kill()
    allowed = ("failed", "done") if harness.copies_directly else ("failed",)
    assert reader("outcome", read, 60).startswith(allowed)
    assert reader.read(link, WHOLE_REGION).startswith("failed")
    assert reader.read(harness.link, WHOLE_REGION) == "done"
    assert np.array_equal(reader.memory[0], harness.source.memory[0])


@pytest.mark.slow
def test_a_reader_that_dies_in_mid_read_leaves_its_source_serving(harness, reader, request):
    if harness.transport == "nixl" and not harness.copies_directly:
        reason = "UCX aborts when it can't send its reply to a read over TCP"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    source = harness.start()
    doomed = harness.start()
    link = doomed("link", source("endpoint"))
    assert doomed.read(link, WHOLE_REGION) == "done"
    with source.frozen():
        doomed("outcome", doomed("start", link, WHOLE_REGION), 0.5)
        doomed.process.kill()
        doomed.process.wait()
    assert reader.read(reader("link", source("endpoint")), WHOLE_REGION) == "done"


def test_nothing_lands_after_mooncake_has_timed_out(tmp_path_factory):
    short_timeouts = {"MC_TCP_STATUS_TIMEOUT_SEC": 1, "MC_TCP_PROGRESS_TIMEOUT_SEC": 1}
    with TransportHarness("mooncake_tcp", tmp_path_factory) as harness:
        source = harness.start()
        reader = harness.start(short_timeouts)
        source.fill(0)
        link = reader("link", source("endpoint"))
        assert reader.read(link, [(1, 1, [(0, 0, 1)])]) == "done"
        with source.frozen():
            assert reader.read(link, [(0, 0, WHOLE_REGION_ROWS[:10])]).startswith("failed")
        time.sleep(1)
        assert not reader.memory[0].any()
        assert reader.read(link, WHOLE_REGION) == "done"
