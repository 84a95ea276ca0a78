"""Injects one fault after another into a loaded mesh: two workers a role, each on its own host.

CHAOS_FAULTS sets the number of faults, and CHAOS_SEED varies the run.
"""

import itertools
import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from pdmesh.config.roles import other_role
from tests.support import tiny
from tests.support.hosts import SWITCH, hosts
from tests.support.needs import DISTINCT_TRANSPORTS, need_transport
from tests.support.processes import Cluster, events, eventually, has_ended
from tests.support.ranks import process_of_rank

FAULTS = int(os.environ.get("CHAOS_FAULTS", 100))
SEED = os.environ.get("CHAOS_SEED", "0")
PREFILLS = ["prefill-0", "prefill-1"]
DECODES = ["decode-0", "decode-1"]
NAMES = PREFILLS + DECODES
WITH_TWO_RANKS = ["prefill-0", "decode-0"]
"""Their ranks are replicas, since answers are exact only among equal tensor-parallel sizes."""
KINDS = ["kill", "freeze", "frozen rank", "restart", "partition", "one cable", "switch"]
CLIENTS = 6
LONGEST_PAUSE_S = 2.0
LEASE_S = 4
UCX_ABORT = "Fatal: unexpected error: Endpoint timeout"
"""Over TCP, UCX ends a prefill worker with this if a reader dies in mid-read."""


class Fault(NamedTuple):
    worker: str
    kind: str
    lasts_s: float
    peer: str
    """The worker that a "one cable" fault cuts this worker off from."""


def random_fault(rng, role):
    kind = rng.choice(KINDS)
    names = WITH_TWO_RANKS if kind == "frozen rank" else NAMES
    return Fault(
        worker=rng.choice([name for name in names if name.startswith(role)]),
        kind=kind,
        lasts_s=rng.choice([0.5, 2.5, 2.5, LEASE_S + 1]),
        peer=f"{other_role(role)}-{rng.randrange(2)}",
    )


class Mesh(Cluster):
    def __init__(self, model, machines, transport):
        super().__init__(model)
        self.hosts = dict(zip(NAMES, machines, strict=True))
        self.transport = transport
        self.processes = {}
        self.num_ucx_aborts = 0

    def launch(self, name):
        """A worker always gets the same ports. decode-0 reads directly, and decode-1 stages."""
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
            data_parallel_size=2 if name in WITH_TWO_RANKS else 1,
        )

    def relaunch(self, name):
        self.launch(name)
        self.processes[name].expect("ready on")

    def freeze_rank(self, name, lasts_s):
        """A worker rides out a brief freeze of its rank. After a longer one it must exit."""
        process = self.processes[name]
        rank = process_of_rank(process.popen.pid, 1)
        rank.suspend()
        if lasts_s < 1:
            time.sleep(lasts_s)
            rank.resume()
            return
        assert process.wait() == 1
        assert f"{name}/rank-1 is frozen" in process.output
        assert has_ended(rank)
        self.relaunch(name)

    def workers(self):
        """While a test waits on the workers, this restarts any that UCX aborted, as `up` would."""
        for name in PREFILLS:
            process = self.processes[name]
            if process.popen.poll() is not None and UCX_ABORT in process.output:
                self.num_ucx_aborts += 1
                self.relaunch(name)
        return super().workers()

    def await_all_ready(self):
        for name in DECODES:
            self.await_paired(name, *PREFILLS)
        eventually(lambda: [w["state"] for w in self.workers().values()] == ["ready"] * 4)

    def switch(self, name, role):
        """The gateway refuses while the other role's fault leaves it no worker to spare."""
        eventually(lambda: self.post("/switch", worker=name, role=role).ok, f"{name} to switch")

    def inject(self, name, kind, lasts_s, peer):
        process = self.processes[name]
        host = self.hosts[name]
        if kind in ("kill", "restart"):
            process.send(signal.SIGKILL if kind == "kill" else signal.SIGTERM)
            assert process.wait() == (-signal.SIGKILL if kind == "kill" else 0)
            self.relaunch(name)
        elif kind == "frozen rank":
            self.freeze_rank(name, lasts_s)
        elif kind == "switch":
            role = name.partition("-")[0]
            self.switch(name, other_role(role))
            time.sleep(lasts_s)
            self.switch(name, role)
        elif kind == "freeze":
            process.send(signal.SIGSTOP)
            time.sleep(lasts_s)
            process.send(signal.SIGCONT)
        else:
            with host.cut_off() if kind == "partition" else host.cut_from(self.hosts[peer].address):
                time.sleep(lasts_s)

    def ask(self, case):
        """Returns a request's tokens, and the times of its start and of each token."""
        prompt, count, seed = case
        tokens = []
        times = [time.monotonic()]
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
def test_under_random_faults_no_request_fails_or_changes_and_no_page_leaks(
    model, transport, monkeypatch, capsys
):
    need_transport(transport)
    monkeypatch.setenv("PDMESH_CLUSTER_TOKEN", "chaos")
    rng = random.Random(SEED + transport)
    cases = [
        (tuple(tiny.prompt_of(rng.randint(1, 600), seed)), rng.randint(1, 64), seed)
        for seed in range(150)
    ]
    with hosts(4) as machines, Mesh(model, machines, transport) as mesh:
        mesh.bootstrap(host=SWITCH, lease_s=LEASE_S)
        mesh.gateway(handover_delay_s=0.1)
        for name in NAMES:
            mesh.launch(name)
        mesh.await_all_ready()
        expected = {case: mesh.ask(case)[0] for case in cases}
        problems = []
        pauses = []  # Each is the start and the end of one request's longest wait for a token.
        is_busy = True

        def client(number):
            client_rng = random.Random(number)
            count = 0
            while is_busy:
                count += 1
                try:
                    case = client_rng.choice(cases)
                    tokens, times = mesh.ask(case)
                    assert tokens == expected[case], "the answer differs"
                    pauses.append(
                        max(itertools.pairwise(times), key=lambda wait: wait[1] - wait[0])
                    )
                except Exception as error:  # noqa: BLE001 - all are reported at the end
                    problems.append(f"{time.strftime('%X')} {error!r:.300}")
                    time.sleep(0.1)
            return count

        kinds = Counter()
        kills = []
        with ThreadPoolExecutor(CLIENTS + 2) as pool:
            clients = [pool.submit(client, number) for number in range(CLIENTS)]
            try:
                while kinds.total() < FAULTS:
                    time.sleep(0.3 + rng.random())
                    roles = rng.choice([["prefill"], ["decode"], *[["prefill", "decode"]] * 3])
                    plan = [random_fault(rng, role) for role in roles[: FAULTS - kinds.total()]]
                    with capsys.disabled():
                        print(
                            time.strftime("%X"),
                            [(fault.worker, fault.kind, fault.lasts_s) for fault in plan],
                            flush=True,
                        )
                    kinds.update(fault.kind for fault in plan)
                    if {fault.kind for fault in plan} <= {"kill", "restart"}:
                        kills += [time.monotonic() for fault in plan if fault.kind == "kill"]
                    injections = [pool.submit(mesh.inject, *fault) for fault in plan]
                    for injection in injections:
                        injection.result()
                    mesh.await_all_ready()
            finally:
                is_busy = False
        mesh.await_idle()
        after_kills = [
            end - start
            for start, end in pauses
            if any(start - 1 < killed_at < end for killed_at in kills)
        ]
        longest_pause_s = max(end - start for start, end in pauses)
        names = "worker_lost", "handoff_failed", "handed_over"
        failovers = {name: int(mesh.metric("pdmesh_failovers_total", kind=name)) for name in names}
        summary = (
            f"{transport}: {dict(kinds)}\n"
            f"{sum(c.result() for c in clients)} requests, {len(problems)} failed or differed\n"
            f"{failovers}, and {mesh.num_ucx_aborts} workers aborted by UCX\n"
            f"longest pause: {max(after_kills, default=0):.2f} s after "
            f"{len(kills)} kills, {longest_pause_s:.2f} s after any fault"
        )
    with capsys.disabled():
        print(summary)
    assert not problems
    assert kinds["switch"] > 0
    assert failovers["worker_lost"] > 0
    assert failovers["handoff_failed"] > 0
    assert max(after_kills) < LONGEST_PAUSE_S
