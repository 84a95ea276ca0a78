"""Replays a step of answers as one CUDA graph, in place of hundreds of launches from Python.

A graph is fixed in its shapes and addresses. So there is one for each of a few batch sizes, a
batch is padded to the next, and what changes is copied into arrays that the graph reads.
"""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pdmesh.kernels.base import Kernels, RefillableAttention
from pdmesh.kv.geometry import GroupKind
from pdmesh.kv.pool import KvPool
from pdmesh.kv.spans import Span
from pdmesh.models.decoder import Decoder
from pdmesh.models.spec import ModelSpec

LARGEST_BATCH = 256

Replay = Callable[[], Tensor]
Capture = Callable[[Replay], Replay]
"""Runs a function, and returns one that repeats its work on the device, into the same result."""


class CudaCapture:
    """Its graphs share their memory, so one's result lasts only until the next replay of any."""

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()

    def __call__(self, function: Replay) -> Replay:
        graph = torch.cuda.CUDAGraph()
        # Transports may use the device meanwhile, from their own threads.
        with torch.cuda.graph(graph, self._memory, capture_error_mode="thread_local"):
            result = function()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


@dataclass(frozen=True)
class _Graph:
    inputs: Tensor
    """Token ids, and positions."""
    attention: RefillableAttention
    replay: Replay


def graph_obstacle(spec: ModelSpec, attention: Kernels) -> str:
    """These make the host choose, at each step, what the device is to do."""
    if attention.name != "triton":
        return f"attention is on the {attention.name} kernels"
    if spec.experts:
        return "the model has experts"
    if any(group.kind is GroupKind.STATE for group in spec.cache_groups):
        return "the model has recurrent layers"
    return "the model drafts with a head" if spec.head else ""


def batch_sizes(most: int) -> list[int]:
    most = min(most, LARGEST_BATCH)
    return [size for size in (1, 2, 4, 8, *range(16, most, 16)) if size < most] + [most]


class Graphs:
    @torch.inference_mode()
    def __init__(
        self,
        model: Decoder,
        kernels: Kernels,
        pool: KvPool,
        capture: Capture,
        most_rows: int,
        context_length: int,
    ) -> None:
        self._model = model
        self._pool = pool
        self.sizes = batch_sizes(most_rows)
        self._graphs: dict[int, _Graph] = {}
        for size in reversed(self.sizes):  # The smaller then fit in the memory of the larger.
            pages = size * pool.geometry.pages_for(context_length)
            attention = kernels.refillable_attention(size, pool.geometry.page_size, pages)
            self._graphs[size] = self._make(size, attention, capture)

    def _make(self, size: int, attention: RefillableAttention, capture: Capture) -> _Graph:
        inputs = torch.zeros((2, size), dtype=torch.int64, device=self._pool.device)

        def forward() -> Tensor:
            step = self._model.begin(self._pool, [Span(0, 1, ())] * size)
            step.attention, step.positions = attention, inputs[1]
            return self._model.hidden_states(step, inputs[0])

        forward()  # It compiles the kernels. The batch is all padding, and writes to no page.
        return _Graph(inputs, attention, capture(forward))

    def run(self, spans: Sequence[Span], token_ids: Sequence[int]) -> Tensor | None:
        """The last hidden states, if there is a graph for this batch."""
        if not 0 < len(spans) == len(token_ids) <= self.sizes[-1]:
            return None
        size = self.sizes[bisect.bisect_left(self.sizes, len(spans))]
        graph, padding = self._graphs[size], [0] * (size - len(spans))
        inputs = [*token_ids, *padding, *(span.start for span in spans), *padding]
        graph.inputs.copy_(self._model.begin(self._pool, spans).indices(inputs).view(2, size))
        graph.attention.refill(spans)
        return graph.replay()[: len(spans)]
