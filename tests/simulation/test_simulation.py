"""A short run. `make simulate` is the long one."""

import os
import subprocess
import sys
from collections import Counter

import pytest
from pdmesh.gateway.relay import Relay

from pdmesh.engine.engine import Engine
from pdmesh.engine.tables import Tables
from pdmesh.handoff.receiver import Receiver
from pdmesh.rpc.breaker import Breaker
from tests.simulation.world import simulate

SEEDS = range(100)


def test_the_invariants_hold_through_every_kind_of_fault():
    totals = Counter()
    for seed in SEEDS:
        print(f"make simulate ARGS='--seed {seed}'")
        totals += simulate(seed).counts
    faults = {"kill", "freeze", "partition", "drain", "reset", "message", "read", "late read"}
    assert totals.keys() >= faults | {"worker_lost", "handoff_failed", "retracted", "typed error"}
    assert totals["overlapped rows"]


def test_a_seed_replays_in_another_process():
    command = [sys.executable, "-m", "tests.simulation", "--seed=7"]
    environ = os.environ | {"PYTHONHASHSEED": "random"}
    replayed = subprocess.run(command, capture_output=True, text=True, env=environ, check=True)
    assert replayed.stdout.strip() == simulate(7).digest != simulate(8).digest


def accepts_a_failed_read(receiver, error, now, real=Receiver.on_read_end):
    return real(receiver, None, now)


def forgets_the_answer_so_far(relay, route, real=Relay._to_decode):
    message = real(relay, route)
    message.ClearField("answer_token_ids")
    return message


def keeps_the_pages(tables, sequence, real=Tables.free):
    sequence.pages[0] = sequence.pages[0][:3]
    real(tables, sequence)


@pytest.mark.parametrize(
    ("owner", "name", "bug", "symptom"),
    [
        (Engine, "quarantine", lambda *_: None, "a read landed in pages that had been given away"),
        (Receiver, "on_read_end", accepts_a_failed_read, "a step read KV that isn't its own"),
        (Relay, "_to_decode", forgets_the_answer_so_far, "was changed|max_retries"),
        (Tables, "free", keeps_the_pages, "a page is held by nobody|a page leaked"),
        (Breaker, "pause_left_s", lambda breaker, _: 1e9 * breaker._failures, "stayed banned|no "),
    ],
    ids=["no quarantine", "failed read", "restarted answer", "leak", "permanent ban"],
)
def test_it_finds_a_bug_that_is_put_in(monkeypatch, owner, name, bug, symptom):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(Exception, match=symptom):
        list(map(simulate, SEEDS))
