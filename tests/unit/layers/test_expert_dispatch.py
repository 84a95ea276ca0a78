"""Which rows go to which replicas' experts. Each replica is a thread, and queues are the wire."""

from concurrent.futures import ThreadPoolExecutor
from queue import Queue

import pytest
import torch

from pdmesh.kernels.reference.experts import TorchExperts
from pdmesh.layers.expert_dispatch import ExpertDispatcher, expert_holders
from pdmesh.layers.parallel import Parallel

NUM_REPLICAS = 4
NUM_EXPERTS = 8
TOP_K = 2


def route(x):
    """A row's first numbers name its experts."""
    return x[:, :TOP_K].long(), x[:, TOP_K : 2 * TOP_K].contiguous()


def experts_with(ids):
    return TorchExperts({id_: lambda x, id_=id_: x * (id_ + 1) for id_ in ids})


class Counterpart(Parallel):
    def __init__(self, replica, wires, expert_parallel_size):
        super().__init__(0, 1, replica, NUM_REPLICAS, expert_parallel_size)
        self.wires = wires
        self.received = []

    def exchange_counts(self, outgoing):
        ones = [1] * NUM_REPLICAS
        return outgoing.tolist(), self.exchange_rows(outgoing, ones, ones).tolist()

    def exchange_rows(self, x, outgoing, incoming):
        for wire, rows in zip(self.wires[self.replica], x.split(outgoing), strict=True):
            wire.put(rows)
        parts = [wires[self.replica].get(timeout=10) for wires in self.wires]
        assert list(map(len, parts)) == incoming
        self.received.append(incoming)
        return torch.cat(parts)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_goes_once_to_each_rank_that_holds_one_of_its_experts_and_to_no_other(dtype):
    choices_by_replica = [[(0, 1), (1, 6), (7, 2)], [], [(6, 7)], [(3, 0)]]
    rows_by_replica = [
        torch.tensor([[*ids, 0.25, 0.5, 3] for ids in choices], dtype=dtype).view(-1, 5)
        for choices in choices_by_replica
    ]
    wires = [[Queue() for _ in range(NUM_REPLICAS)] for _ in range(NUM_REPLICAS)]
    counterparts = [Counterpart(replica, wires, NUM_REPLICAS) for replica in range(NUM_REPLICAS)]

    def run(counterpart, x):
        experts = experts_with(counterpart.expert_ids(NUM_EXPERTS, counterpart.replica))
        holders = expert_holders(counterpart, NUM_EXPERTS)
        return ExpertDispatcher(counterpart, route, experts, TOP_K, holders).to_holders(x)

    with ThreadPoolExecutor(NUM_REPLICAS) as threads:
        results = list(threads.map(run, counterparts, rows_by_replica))
    for x, found in zip(rows_by_replica, results, strict=True):
        torch.testing.assert_close(found, experts_with(range(NUM_EXPERTS))(x, *route(x)))
    rows_from_each = [counterpart.received[1] for counterpart in counterparts]
    assert rows_from_each == [[2, 0, 0, 1], [1, 0, 0, 1], [0, 0, 0, 0], [2, 0, 1, 0]]


def test_an_expert_that_is_split_has_a_holder_for_each_of_its_parts():
    halved = expert_holders(Parallel(0, 1, 0, 4, expert_parallel_size=2), 2)
    assert halved.int().tolist() == [[1, 1, 0, 0], [0, 0, 1, 1]]
    # With two ranks a replica, the second ranks hold the second and the fourth set of experts.
    second_ranks = expert_holders(Parallel(1, 2, 0, 2, expert_parallel_size=4), 4)
    assert second_ranks.int().tolist() == [[0, 0], [1, 0], [0, 0], [0, 1]]
