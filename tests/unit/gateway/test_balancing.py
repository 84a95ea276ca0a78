"""The balancing policy, on workers whose counters follow a given load."""

import random
from collections import Counter
from itertools import pairwise

import pytest
from pdmesh.gateway.control.demand import WorkerLoad
from pdmesh.gateway.control.policy import BalancingPolicy

from pdmesh.config.settings import GatewaySettings
from pdmesh.v1.worker_pb2 import Work

PROMPT_S = 0.5
STEP_FLOOR_S = 0.02


class Mesh:
    """Its load is the workers that prompts keep busy, and those that decoding's rows do."""

    def __init__(self, prefill, decode, num_gateways=1, **settings):
        roles = ["prefill"] * prefill + ["decode"] * decode
        self.roles = {f"worker-{index}": role for index, role in enumerate(roles)}
        self.work = {name: Work() for name in self.roles}
        self.policies = [BalancingPolicy(GatewaySettings(**settings)) for _ in range(num_gateways)]
        self.now_s = 0
        self.backlog_s = 0.0
        self.occupancy = 0.0
        self.decisions = []

    @property
    def split(self):
        counts = Counter(self.roles.values())
        return counts["prefill"], counts["decode"]

    def run(self, seconds, prompts, rows):
        for _ in range(seconds):
            self.now_s += 1
            loads = self._second(prompts, rows)
            decisions = {policy.update(self.now_s, loads) for policy in self.policies}
            (decision,) = decisions
            if decision:
                self.roles[decision.worker_id] = decision.role
                self.decisions.append((self.now_s, decision))

    def _second(self, prompts, rows):
        num_prefill, num_decode = self.split
        done_s = min(num_prefill, self.backlog_s + prompts)
        self.backlog_s += prompts - done_s
        loads = []
        for name, role in self.roles.items():
            work = Work()
            work.CopyFrom(self.work[name])
            pending = 0
            if role == "prefill":
                work.prompt_s += done_s / num_prefill
                work.prompt_tokens = int(1000 * work.prompt_s)
                work.prompts = int(work.prompt_s / PROMPT_S)
                pending = int(1000 * self.backlog_s / num_prefill)
            elif rows:
                work.decode_s += 1
                work.decode_steps += round(max(0.05, 1 - rows / num_decode) / STEP_FLOOR_S)
                work.shortest_step_s = STEP_FLOOR_S
            work.decode_occupancy = self.occupancy / num_decode if role == "decode" else 0
            self.work[name] = work
            loads.append(WorkerLoad(name, role, work, pending, num_requests=0))
        return loads


def test_roles_follow_the_load_there_and_back_and_every_gateway_agrees():
    mesh = Mesh(4, 4, num_gateways=3)
    mesh.run(120, prompts=4.6, rows=1)
    assert mesh.split == (6, 2)
    mesh.run(180, prompts=1.2, rows=4.2)
    assert mesh.split == (2, 6)
    assert [decision.role for _, decision in mesh.decisions] == ["prefill"] * 2 + ["decode"] * 4
    assert "prefill needs" in mesh.decisions[0][1].reason


def test_decode_workers_that_are_always_busy_but_fast_are_not_given_more():
    mesh = Mesh(4, 4)
    mesh.run(300, prompts=1, rows=0.3)
    assert not mesh.decisions
    assert mesh.policies[0].wanted == {"prefill": 2, "decode": 1}


@pytest.mark.parametrize(("prompts", "rows", "split"), [(50, 0, (7, 1)), (0, 50, (1, 7))])
def test_each_role_keeps_a_worker_under_any_overload(prompts, rows, split):
    mesh = Mesh(4, 4)
    mesh.run(300, prompts, rows)
    assert mesh.split == split


def test_the_wanted_count_can_exceed_the_workers_that_there_are():
    mesh = Mesh(1, 1)
    mesh.run(30, prompts=3, rows=0.1)
    assert mesh.policies[0].wanted["prefill"] >= 3


def test_a_role_that_has_lost_its_last_worker_gets_one():
    mesh = Mesh(3, 0)
    mesh.run(10, prompts=0, rows=0)
    assert mesh.split == (2, 1)


def test_full_batches_need_decode_workers_however_short_their_steps():
    mesh = Mesh(5, 3)
    mesh.occupancy = 3
    mesh.run(60, prompts=1, rows=0.3)
    assert mesh.split[1] > 3


@pytest.mark.parametrize(
    ("target", "role"), [({"target_ttft_ms": 550}, "prefill"), ({"target_itl_ms": 55}, "decode")]
)
def test_a_tighter_target_draws_workers_to_its_role(target, role):
    relaxed = Mesh(4, 4)
    tight = Mesh(4, 4, **target)
    for mesh in (relaxed, tight):
        mesh.run(200, prompts=1.9, rows=1.3)
    assert not relaxed.decisions
    assert {decision.role for _, decision in tight.decisions} == {role}


def test_a_target_that_no_decode_worker_can_meet_leaves_prefill_enough_to_keep_up():
    mesh = Mesh(5, 3, target_itl_ms=5)
    mesh.run(600, prompts=2.5, rows=1.5)
    assert mesh.split == (3, 5)
    assert len(mesh.decisions) == 2


@pytest.mark.parametrize("seed", range(5))
def test_a_noisy_load_between_two_splits_causes_under_one_switch_in_ten_minutes(seed):
    rng = random.Random(seed)
    mesh = Mesh(4, 4)
    for _ in range(3600):
        mesh.run(1, prompts=3.1 * rng.expovariate(1), rows=2.3 * rng.uniform(0.7, 1.3))
    assert len(mesh.decisions) < 6


def test_a_load_that_swings_is_followed_ever_less_eagerly():
    mesh = Mesh(2, 2)
    for _ in range(20):
        mesh.run(90, prompts=2.2, rows=0.2)
        mesh.run(90, prompts=0.2, rows=2.2)
    pairs = pairwise(mesh.decisions)
    reversals = [later_s for (_, one), (later_s, other) in pairs if one.role != other.role]
    assert 1 <= len(reversals) <= 10
