"""Two workers a side, each on a host of its own, under load and one fault after another.

CHAOS_FAULTS and CHAOS_SEED make a shorter or another run.
"""

import itertools
import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import tiny
from tests.support.hosts import SWITCH, hosts
from tests.support.needs import DISTINCT_TRANSPORTS, need_transport
from tests.support.processes import Cluster, events, eventually

FAULTS, SEED = int(os.environ.get("CHAOS_FAULTS", 100)), os.environ.get("CHAOS_SEED", "0")
NAMES = ["prefill-0", "prefill-1", "decode-0", "decode-1"]
KINDS = ["kill", "freeze", "restart", "partition", "one cable"]
CLIENTS = 6
LONGEST_PAUSE_S = 2.0
LEASE_S = 4


class Mesh(Cluster):
    def __init__(self, model, machines, transport):
        super().__init__(model)
        self.hosts, self.transport = dict(zip(NAMES, machines, strict=True)), transport
        self.processes = {}

    def launch(self, name):
        """Always on the same ports. One decode worker is read directly, and the other staged."""
        host = self.hosts[name]
        self.processes[name] = self.worker(
            name,
            program=host.program,
            env={"UCX_TLS": "tcp"},
            host=host.address,
            port=7000,
            transport=self.transport,
            transport_ports="20000-20099",
            max_total_tokens=4096,
            chunked_prefill_size=64,
            kv_layout="hnd" if name == "decode-1" else "nhd",
        )

    def await_whole(self):
        for name in NAMES[2:]:
            self.await_paired(name, *NAMES[:2])
        eventually(lambda: [w["state"] for w in self.workers().values()] == ["ready"] * 4)

    def harm(self, name, kind, lasts_s, peer):
        process, host = self.processes[name], self.hosts[name]
        if kind in ("kill", "restart"):
            process.send(signal.SIGKILL if kind == "kill" else signal.SIGTERM)
            assert process.wait() == (-signal.SIGKILL if kind == "kill" else 0)
            self.launch(name)
            self.processes[name].expect("ready on")
        elif kind == "freeze":
            process.send(signal.SIGSTOP)
            time.sleep(lasts_s)
            process.send(signal.SIGCONT)
        else:
            with host.cut_off() if kind == "partition" else host.cut_from(self.hosts[peer].address):
                time.sleep(lasts_s)

    def ask(self, case):
        """Its tokens, and the times at which it began and at which each came."""
        prompt, count, seed = case
        tokens, times = [], [time.monotonic()]
        response = self.request(list(prompt), count, stream=True, temperature=1, seed=seed)
        assert response.status_code == 200, response.text
        for event in events(response):
            assert event is None or "error" not in event, event
            if event:
                tokens += event["choices"][0]["token_ids"]
                times.append(time.monotonic())
        return tokens, times


@pytest.mark.timeout(120 + 30 * FAULTS)
@pytest.mark.parametrize("transport", DISTINCT_TRANSPORTS)
def test_no_request_fails_or_changes_and_no_page_leaks(model, transport, monkeypatch, capsys):
    need_transport(transport)
    monkeypatch.setenv("PDMESH_CLUSTER_TOKEN", "chaos")
    chance = random.Random(SEED + transport)
    cases = [
        (tuple(tiny.prompt_of(chance.randint(1, 600), seed)), chance.randint(1, 64), seed)
        for seed in range(150)
    ]
    with hosts(4) as machines, Mesh(model, machines, transport) as mesh:
        mesh.bootstrap(host=SWITCH, lease_s=LEASE_S)
        mesh.gateway(handover_delay_s=0.1)
        for name in NAMES:
            mesh.launch(name)
        mesh.await_whole()
        expected = {case: mesh.ask(case)[0] for case in cases}
        problems, pauses, is_busy = [], [], True

        def client(number):
            own, count = random.Random(number), 0
            while is_busy:
                count += 1
                try:
                    tokens, times = mesh.ask(case := own.choice(cases))
                    assert tokens == expected[case], "the answer differs"
                    pauses.append(max(itertools.pairwise(times), key=lambda gap: gap[1] - gap[0]))
                except Exception as error:  # noqa: BLE001 - all are reported at the end
                    problems.append(f"{time.strftime('%X')} {error!r:.300}")
                    time.sleep(0.1)
            return count

        kinds, kills = Counter(), []
        with ThreadPoolExecutor(CLIENTS + 2) as pool:
            clients = [pool.submit(client, number) for number in range(CLIENTS)]
            try:
                while kinds.total() < FAULTS:
                    time.sleep(0.3 + chance.random())
                    roles = chance.choice([["prefill"], ["decode"], *[["prefill", "decode"]] * 3])
                    plan = [
                        (
                            f"{role}-{chance.randrange(2)}",
                            chance.choice(KINDS),
                            chance.choice([0.5, 2.5, 2.5, LEASE_S + 1]),
                            f"{'decode' if role == 'prefill' else 'prefill'}-{chance.randrange(2)}",
                        )
                        for role in roles[: FAULTS - kinds.total()]
                    ]
                    with capsys.disabled():
                        print(time.strftime("%X"), [fault[:3] for fault in plan], flush=True)
                    kinds.update(fault[1] for fault in plan)
                    if {fault[1] for fault in plan} <= {"kill", "restart"}:
                        kills += [time.monotonic() for fault in plan if fault[1] == "kill"]
                    for harm in [pool.submit(mesh.harm, *fault) for fault in plan]:
                        harm.result()
                    mesh.await_whole()
            finally:
                is_busy = False
        mesh.await_idle()
        after_kills = [b - a for a, b in pauses if any(a - 1 < at < b for at in kills)]
        names = "worker_lost", "handoff_failed", "handed_over"
        failovers = {name: int(mesh.metric("pdmesh_failovers_total", kind=name)) for name in names}
        summary = (
            f"{transport}: {dict(kinds)}\n"
            f"{sum(c.result() for c in clients)} requests, {len(problems)} failed or differed\n"
            f"{failovers}\nlongest pause: {max(after_kills, default=0):.2f} s after "
            f"{len(kills)} kills, {max(b - a for a, b in pauses):.2f} s after any fault"
        )
    with capsys.disabled():
        print(summary)
    assert not problems
    assert failovers["worker_lost"] > 0 < failovers["handoff_failed"]
    assert max(after_kills) < LONGEST_PAUSE_S
