"""A short run. `make simulate` is the long one."""

import os
import subprocess
import sys
from collections import Counter

import pytest

from pdmesh.engine.core import EngineCore
from pdmesh.engine.scheduler.kv_cache_manager import KvCacheManager
from pdmesh.errors import RequestError
from pdmesh.kv_transfer.protocol.receiver import Receiver
from pdmesh.rpc.breaker import Breaker
from tests.simulation.gateway import RESTARTED_ANSWER_BUG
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
    assert totals["switch"] > 30


def test_a_seed_replays_in_another_process():
    command = [sys.executable, "-m", "tests.simulation", "--seed=7"]
    environ = os.environ | {"PYTHONHASHSEED": "random"}
    replayed = subprocess.run(command, capture_output=True, text=True, env=environ, check=True)
    assert replayed.stdout.strip() == simulate(7).digest != simulate(8).digest


def accepts_a_failed_read(receiver, error, now, real=Receiver.on_read_end):
    return real(receiver, None, now)


def keeps_the_pages(kv_cache, sequence, real=KvCacheManager.free):
    sequence.pages[0] = sequence.pages[0][:3]
    real(kv_cache, sequence)


def bans_for_ever(breaker, now):
    breaker.open_until = 1e9


@pytest.mark.parametrize(
    ("owner", "name", "bug", "symptom"),
    [
        (
            EngineCore,
            "quarantine",
            lambda *_: None,
            "a read landed in pages that had been given away",
        ),
        (Receiver, "on_read_end", accepts_a_failed_read, "a step read KV that isn't its own"),
        (*RESTARTED_ANSWER_BUG, "was changed|max_retries"),
        (KvCacheManager, "free", keeps_the_pages, "a page is held by nobody|a page leaked"),
        (Breaker, "on_failure", bans_for_ever, "stayed banned"),
    ],
    ids=["no quarantine", "failed read", "restarted answer", "leak", "permanent ban"],
)
def test_the_simulation_finds_an_injected_bug(monkeypatch, owner, name, bug, symptom):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises((AssertionError, RequestError), match=symptom):
        list(map(simulate, SEEDS))
