"""Replays a decode step as one CUDA graph, in place of hundreds of launches from Python.

A graph is fixed in its shapes and addresses. So there is one for each of a few numbers of rows, a
batch is padded to the next of those, and what changes is copied into arrays that the graph reads.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from pdmesh.engine.scheduler.steps import DecodeShape, decode_shape
from pdmesh.kernels.base import Kernels, RefillableAttention, RefillableRecurrence
from pdmesh.kv.memory import KvMemory
from pdmesh.kv.spans import Segment, TokenSpan
from pdmesh.layers.forward_batch import ForwardBatch
from pdmesh.models.interface import Model
from pdmesh.models.spec import ModelSpec
from pdmesh.models.transformers.spec import TransformersSpec

MAX_ROWS = 256
SMALL_SIZES = (1, 2, 4, 8)
SIZE_STEP = 16
SIZES_WITH_DRAFTS = (4, 8, 16, 32, 64, 128, 256, 512)
"""Steps with draft tokens get fewer sizes, since each graph keeps its delta nets' inputs alive."""

Result = TypeVar("Result")


class Capture(Protocol):
    def __call__(self, function: Callable[[], Result]) -> Callable[[], Result]:
        """Runs the function, and returns one that repeats its device work, into the same result."""


class CudaCapture:
    """Its graphs share their memory, so a result lasts only until another of them is replayed."""

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()

    def __call__(self, function: Callable[[], Result]) -> Callable[[], Result]:
        graph = torch.cuda.CUDAGraph()
        # Transports may use the device meanwhile, from their own threads.
        with torch.cuda.graph(graph, self._memory, capture_error_mode="thread_local"):
            result = function()

        def replay() -> Result:
            graph.replay()
            return result

        return replay


def graph_obstacle(spec: ModelSpec | TransformersSpec, kernels: Kernels, attention: Kernels) -> str:
    """Returns why this model can't run as a graph, or an empty string if it can.

    Each obstacle makes the host choose, at every step, what the device is to do.
    """
    if attention.name != "triton":
        return f"attention is on the {attention.name} kernels"
    if isinstance(spec, TransformersSpec):
        return "transformers computes the model"
    if kernels.name != "triton" and (spec.experts or spec.has_recurrent_state):
        return f"experts and recurrent layers are on the {kernels.name} kernels"
    return ""


def _sizes_up_to(largest: int, sizes: Sequence[int]) -> list[int]:
    largest = min(largest, sizes[-1])
    return [size for size in sizes if size < largest] + [largest]


def graph_shapes(max_sequences: int, max_draft_tokens: int) -> list[DecodeShape]:
    """Returns the shapes to capture, with the fewest rows first."""
    sizes = [*SMALL_SIZES, *range(SIZE_STEP, MAX_ROWS + 1, SIZE_STEP)]
    shapes = [DecodeShape(rows, False) for rows in _sizes_up_to(max_sequences, sizes)]
    if max_draft_tokens:
        max_rows = max_sequences * (1 + max_draft_tokens)
        shapes += [DecodeShape(rows, True) for rows in _sizes_up_to(max_rows, SIZES_WITH_DRAFTS)]
    return sorted(shapes)


class _Graph:
    """One shape's step. With draft tokens, a second graph stores the accepted recurrent states."""

    def __init__(
        self, model: Model, padding: ForwardBatch, attention: RefillableAttention, capture: Capture
    ) -> None:
        """`padding` has the graph's number of rows. Running it writes to no page."""
        self._model = model
        self._padding = padding
        self._attention = attention
        self._num_rows = padding.first_rows[-1]
        self._inputs = padding.int_tensor([0] * 2 * self._num_rows).view(2, -1)
        """The first row has the token ids, and the second their positions."""
        self._recurrence = self._make_recurrence()
        self._forward()  # This compiles the kernels.
        self._replay = capture(self._forward)
        self._commit_recurrence = self._make_recurrence() if padding.has_draft_tokens else None
        if recurrence := self._commit_recurrence:
            self._replay_commit = capture(lambda: self._captured_batch.advance_again(recurrence))

    def _make_recurrence(self) -> RefillableRecurrence | None:
        kv_memory = self._padding.kv_memory
        state_pool = kv_memory.geometry.state_pool
        if state_pool is None:
            return None
        num_slots = kv_memory.pool_pages[state_pool]
        return self._padding.kernels.refillable_recurrence(self._num_rows, num_slots)

    def _forward(self) -> Tensor:
        token_ids, positions = self._inputs
        batch = self._captured_batch = replace(self._padding, is_in_graph=True)
        batch.attention = self._attention
        batch.positions = positions
        if self._recurrence:
            batch.recurrence = self._recurrence
        return self._model.hidden_states(batch, token_ids)

    def run(self, batch: ForwardBatch, token_ids: Sequence[int]) -> Tensor:
        padding = [0] * (self._num_rows - len(token_ids))
        positions = [position for span in batch.spans for position in range(span.start, span.end)]
        inputs = batch.int_tensor([*token_ids, *padding, *positions, *padding])
        self._inputs.copy_(inputs.view(2, -1))
        self._attention.refill(batch.spans)
        if self._recurrence:
            self._recurrence.refill(batch.all_segments())
        batch.replay_commit = self._commit
        return self._replay()[: len(token_ids)]

    def _commit(self, segments: Sequence[Segment]) -> None:
        assert self._commit_recurrence is not None
        self._commit_recurrence.refill(segments)
        self._replay_commit()


class GraphRunner:
    @torch.inference_mode()
    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        kv_memory: KvMemory,
        capture: Capture,
        max_sequences: int,
        context_length: int,
        max_draft_tokens: int = 0,
    ) -> None:
        """`kernels` are those of the decode steps' attention."""
        self.shapes = graph_shapes(max_sequences, max_draft_tokens)
        self._graphs: dict[DecodeShape, _Graph] = {}
        geometry = kv_memory.geometry
        # The largest graph comes first, so that the smaller ones fit in its memory.
        for shape in reversed(self.shapes):
            max_pages = min(shape.rows, max_sequences) * geometry.pages_for(context_length)
            span_rows = 1 + max_draft_tokens if shape.has_draft_tokens else 1
            attention = kernels.refillable_attention(
                shape.rows, geometry.page_size, max_pages, span_rows
            )
            num_drafts = shape.rows - 1 if shape.has_draft_tokens else 0
            spans = [TokenSpan(0, shape.rows, (), num_draft_tokens=num_drafts)]
            padding = model.prepare_batch(kv_memory, spans)
            self._graphs[shape] = _Graph(model, padding, attention, capture)

    def run(
        self, batch: ForwardBatch, token_ids: Sequence[int], shared_shape: DecodeShape | None
    ) -> Tensor | None:
        """Returns the last hidden states, or None if there is no graph for this batch.

        Replicas that share their experts go by `shared_shape`, and not by their own batch.
        """
        needed = shared_shape if batch.parallel.num_replicas > 1 else decode_shape([batch.spans])
        if needed is None or not needed.rows:
            return None
        for shape in self.shapes:
            if shape.rows >= needed.rows and shape.has_draft_tokens == needed.has_draft_tokens:
                return self._graphs[shape].run(batch, token_ids)
        return None
