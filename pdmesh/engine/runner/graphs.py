"""Replays a decode step as one CUDA graph, in place of hundreds of launches from Python.

A graph is fixed in its shapes and addresses. So there is one for each of a few batch sizes, a
batch is padded to the next size, and what changes is copied into arrays that the graph reads.
"""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pdmesh.kernels.base import Kernels, RefillableAttention, RefillableRecurrence
from pdmesh.kv.geometry import GroupKind
from pdmesh.kv.memory import KvMemory
from pdmesh.kv.spans import TokenSpan
from pdmesh.layers.forward_batch import ForwardBatch
from pdmesh.models.interface import Model
from pdmesh.models.spec import ModelSpec
from pdmesh.models.transformers.spec import TransformersSpec

MAX_BATCH_SIZE = 256
SMALL_BATCH_SIZES = (1, 2, 4, 8)
BATCH_SIZE_STEP = 16

Replay = Callable[[], Tensor]
Capture = Callable[[Replay], Replay]
"""Runs a function, and returns one that repeats its work on the device, into the same result."""


class CudaCapture:
    """Its graphs share their memory, so a result lasts only until any of them is replayed."""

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
    """The first row has the token ids, and the second their positions."""
    attention: RefillableAttention
    recurrence: RefillableRecurrence | None
    replay: Replay


def graph_obstacle(spec: ModelSpec | TransformersSpec, kernels: Kernels, attention: Kernels) -> str:
    """Returns why this model can't run as a graph, or an empty string if it can.

    Each obstacle makes the host choose, at every step, what the device is to do.
    """
    if attention.name != "triton":
        return f"attention is on the {attention.name} kernels"
    if isinstance(spec, TransformersSpec):
        return "transformers computes the model"
    has_state = any(group.kind is GroupKind.STATE for group in spec.cache_groups)
    if kernels.name != "triton" and (spec.experts or has_state):
        return f"experts and recurrent layers are on the {kernels.name} kernels"
    return ""


def batch_sizes(max_rows: int) -> list[int]:
    largest = min(max_rows, MAX_BATCH_SIZE)
    sizes = [*SMALL_BATCH_SIZES, *range(BATCH_SIZE_STEP, largest, BATCH_SIZE_STEP)]
    return [size for size in sizes if size < largest] + [largest]


class GraphRunner:
    @torch.inference_mode()
    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        kv_memory: KvMemory,
        capture: Capture,
        max_rows: int,
        context_length: int,
    ) -> None:
        self._model = model
        self._kv_memory = kv_memory
        self.sizes = batch_sizes(max_rows)
        self._graphs: dict[int, _Graph] = {}
        geometry = kv_memory.geometry
        # The largest graph comes first, so that the smaller ones fit in its memory.
        for size in reversed(self.sizes):
            max_pages = size * geometry.pages_for(context_length)
            attention = kernels.refillable_attention(size, geometry.page_size, max_pages)
            self._graphs[size] = self._capture(size, attention, capture)

    def _capture(self, size: int, attention: RefillableAttention, capture: Capture) -> _Graph:
        kv_memory = self._kv_memory
        inputs = torch.zeros((2, size), dtype=torch.int64, device=kv_memory.device)
        token_ids, positions = inputs
        padding = self._model.prepare_batch(kv_memory, [TokenSpan(0, 1, ())] * size)
        recurrence = None
        if (state_pool := kv_memory.geometry.state_pool) is not None:
            num_slots = kv_memory.pool_pages[state_pool]
            recurrence = padding.kernels.refillable_recurrence(size, num_slots)

        def forward() -> Tensor:
            batch = replace(padding, is_in_graph=True)
            batch.attention = attention
            batch.positions = positions
            if recurrence:
                batch.recurrence = recurrence
            return self._model.hidden_states(batch, token_ids)

        forward()  # This compiles the kernels. The batch is all padding, and writes to no page.
        return _Graph(inputs, attention, recurrence, capture(forward))

    def run(self, batch: ForwardBatch, token_ids: Sequence[int], shared_rows: int) -> Tensor | None:
        """Returns the last hidden states, or None if there is no graph for this batch.

        Graphs are for batches in which every sequence decodes one token. Replicas that share
        their experts go by `shared_rows`, which is `ModelInput.graph_rows`.
        """
        spans = batch.spans
        if batch.parallel.num_replicas > 1:
            needed_rows = shared_rows
        else:
            needed_rows = len(spans) if all(span.is_one_decode_token for span in spans) else 0
        if not 0 < needed_rows <= self.sizes[-1]:
            return None
        size = self.sizes[bisect.bisect_left(self.sizes, needed_rows)]
        graph = self._graphs[size]
        padding = [0] * (size - len(spans))
        positions = [span.start for span in spans]
        inputs = batch.int_tensor([*token_ids, *padding, *positions, *padding])
        graph.inputs.copy_(inputs.view(2, size))
        graph.attention.refill(spans)
        if graph.recurrence:
            graph.recurrence.refill(batch.all_segments())
        return graph.replay()[: len(spans)]
