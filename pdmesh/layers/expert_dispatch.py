"""Takes rows to their experts on other replicas, and brings the results back.

Each of a replica's ranks has all of its rows. So a rank deals only with its counterparts, the ranks
with its own number in each replica, and the replica's ranks then add up what came back.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pdmesh.kernels.experts import Experts, Router
from pdmesh.layers.parallel import Parallel


def expert_holders(parallel: Parallel, num_experts: int) -> Tensor:
    """Returns, as [expert, replica], which of this rank's counterparts hold each expert."""
    holders = torch.zeros((num_experts, parallel.num_replicas), dtype=torch.bool)
    for replica in range(parallel.num_replicas):
        expert_ids = parallel.expert_ids(num_experts, replica)
        holders[expert_ids.start : expert_ids.stop, replica] = True
    return holders


def _pack(tensors: Sequence[Tensor]) -> Tensor:
    """Joins [row, any] of several types as bytes, so that one message carries them."""
    return torch.cat([tensor.view(torch.uint8) for tensor in tensors], 1)


def _unpack(packed: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    widths = [tensor.shape[1] * tensor.element_size() for tensor in like]
    return [
        part.clone(memory_format=torch.contiguous_format).view(tensor.dtype)
        for part, tensor in zip(packed.split_with_sizes(widths, 1), like, strict=True)
    ]


class ExpertDispatcher:
    def __init__(
        self, parallel: Parallel, router: Router, experts: Experts, top_k: int, holders: Tensor
    ) -> None:
        """`holders` comes from `expert_holders`, and is on the device."""
        self._parallel = parallel
        self._router = router
        self._experts = experts
        self._top_k = top_k
        self._holders = holders

    def to_holders(self, x: Tensor) -> Tensor:
        """Sends each row only to the counterparts that have its experts, and sums in their order.

        The host must know the sizes of the messages, so this waits for the device.
        """
        parallel = self._parallel
        expert_ids, weights = self._route(x)
        is_sent = self._holders[expert_ids].any(1).T  # [counterpart, row]
        outgoing, incoming = parallel.exchange_counts(is_sent.sum(1))
        sent_rows = is_sent.nonzero_static(size=sum(outgoing))[:, 1]
        inputs = x, expert_ids, weights
        received = parallel.exchange_rows(_pack(inputs)[sent_rows], outgoing, incoming)
        results = self._experts(*_unpack(received, inputs)) if len(received) else x[:0]
        returned = parallel.exchange_rows(results, incoming, outgoing)
        sums = torch.zeros_like(x, dtype=torch.float32)
        return sums.index_add_(0, sent_rows, returned.float()).to(x.dtype)

    def to_all(self, x: Tensor) -> Tensor:
        """Sends every row to every counterpart. They must all have equally many rows.

        A graph fixes the sizes of its messages, so each must have room for every row.
        """
        all_rows = self._parallel.gather_rows(x)
        return self._parallel.reduce_scatter_rows(self._experts(all_rows, *self._router(all_rows)))

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if len(x):
            return self._router(x)
        weights = x.new_empty((0, self._top_k))
        return weights.long(), weights
