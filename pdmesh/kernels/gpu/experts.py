"""A mixture of experts on a GPU, in a fixed number of calls, none of which waits for the device."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from pdmesh.errors import StartupError
from pdmesh.kernels.base import Linear
from pdmesh.kernels.experts import GatedMlp, Routing
from pdmesh.kernels.gpu import routing_kernels
from pdmesh.kernels.gpu.products import MatrixStack, SortedRows, Tile, choose_tile, tiles_for
from pdmesh.kernels.reference.linear import TorchLinear

if TYPE_CHECKING:
    from pdmesh.kernels.gpu.kernels import TritonKernels

MAX_CHOICES = 1 << 17
"""A batch is cut into slices of this many (token, expert) pairs. Each pair has a row of output."""
SORTED_AT_ONCE = 1024
ADDED_DIMS = 512
GROUPED_MM_ALIGNMENT_BYTES = 16
GROUPED_MM_MAX_GROUPS = 1023
GROUPED_MM_GENERATIONS = (9, 10)
"""On other GPUs, and in other types than bfloat16, torch waits for the device and then loops."""


@dataclass(frozen=True)
class TritonRouter:
    kernels: "TritonKernels"
    gate: Linear
    routing: Routing

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        routing = self.routing
        logits = self.gate(x.float())
        group_size = logits.shape[1] // routing.num_groups
        expert_ids = x.new_empty((len(x), routing.top_k), dtype=torch.int64)
        weights = x.new_empty((len(x), routing.top_k))
        self.kernels.launch(
            routing_kernels.choose_experts,
            (len(x),),
            logits,
            routing.bias,
            expert_ids,
            weights,
            float(routing.scale),
            routing_kernels.RoutingShape(
                routing.num_groups, group_size, routing.top_groups, routing.top_k, routing.normalise
            ),
            GROUPS=next_power_of_2(routing.num_groups),
            MEMBERS=next_power_of_2(group_size),
            CHOICES=next_power_of_2(routing.top_k),
            num_warps=1,
        )
        return expert_ids, weights


def _stack(layers: Iterable[Linear]) -> MatrixStack:
    try:
        return MatrixStack.of(cast(list[TorchLinear], list(layers)))
    except ValueError as error:
        raise StartupError(
            f"the triton kernels can't join a layer's experts: {error}; see --attention-backend"
        ) from None


def _suits_grouped_mm(stack: MatrixStack, dtype: torch.dtype) -> bool:
    """Whether torch's grouped product takes these matrices in one launch."""
    weight, _, _, bias = stack.tensors
    if weight.dtype is not dtype or bias is not None or not hasattr(functional, "grouped_mm"):
        return False
    form = stack.form
    alignment = GROUPED_MM_ALIGNMENT_BYTES // dtype.itemsize
    if form.num_rows % alignment or form.num_inputs % alignment:
        return False
    if weight.is_cpu:  # This is Triton's interpreter, which has no device to wait for.
        return True
    generation, _ = torch.cuda.get_device_capability(weight.device)
    is_fused = generation in GROUPED_MM_GENERATIONS and not torch.version.hip
    return is_fused and dtype is torch.bfloat16 and form.num_matrices <= GROUPED_MM_MAX_GROUPS


def _grouped_mm(stack: MatrixStack, x: Tensor, ends: Tensor) -> Tensor:
    form = stack.form
    matrices = stack.tensors.codes.view(form.num_matrices, form.num_rows, form.num_inputs)
    return functional.grouped_mm(x, matrices.mT, offs=ends)


class TritonExperts:
    def __init__(
        self, kernels: "TritonKernels", by_id: Mapping[int, GatedMlp], num_experts: int
    ) -> None:
        self._kernels = kernels
        self._num_experts = num_experts
        self._ids = range(min(by_id), max(by_id) + 1)
        self._gate_up = _stack(by_id[id_].gate_up_proj for id_ in self._ids)
        self._down = _stack(by_id[id_].down_proj for id_ in self._ids)
        # torch's product needs a sorted copy of the rows, with room for every choice. That is
        # mostly waste on a rank that holds only some of the experts.
        self._uses_grouped_mm = len(by_id) == num_experts and all(
            _suits_grouped_mm(stack, kernels.dtype) for stack in (self._gate_up, self._down)
        )
        if not self._uses_grouped_mm:
            self._compile_every_tile()

    def _compile_every_tile(self) -> None:
        """The routing decides how many rows a rank gets, so a warm-up step might miss a tile."""
        kernels = self._kernels
        width = self._gate_up.form.num_inputs
        x = torch.zeros((1, width), dtype=kernels.dtype, device=kernels.device)
        zeros = x.new_zeros(len(self._ids), dtype=torch.int32)
        for tile in tiles_for(x.dtype):
            self._multiply(x, SortedRows(1, ends=zeros, sources=zeros), tile)

    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        out = x.new_empty(x.shape)
        rows_at_once = MAX_CHOICES // next_power_of_2(expert_ids.shape[1])
        tensors = x, expert_ids.contiguous(), weights.contiguous(), out
        for first_row in range(0, len(x), rows_at_once):
            self._run(*(tensor[first_row : first_row + rows_at_once] for tensor in tensors))
        return out

    def _run(self, x: Tensor, expert_ids: Tensor, weights: Tensor, out: Tensor) -> None:
        launch = self._kernels.launch
        num_rows, top_k = expert_ids.shape
        num_choices = num_rows * top_k
        ends = x.new_empty(len(self._ids), dtype=torch.int32)
        sources = x.new_empty(num_choices, dtype=torch.int32)
        places = torch.empty_like(sources)
        launch(
            routing_kernels.sort_choices,
            (len(self._ids),),
            expert_ids,
            ends,
            sources,
            places,
            num_choices,
            self._ids.start,
            top_k,
            CHOICES=SORTED_AT_ONCE,
        )
        if self._uses_grouped_mm:
            gate_and_up = _grouped_mm(self._gate_up, x.index_select(0, sources), ends)
            results = _grouped_mm(self._down, self._kernels.silu_gate(gate_and_up), ends)
        else:
            tile = choose_tile(cdiv(num_choices, self._num_experts), x.dtype)
            results = self._multiply(x, SortedRows(num_choices, ends, sources), tile)
        width = x.shape[1]
        launch(
            routing_kernels.add_results,
            (num_rows, cdiv(width, ADDED_DIMS)),
            results,
            expert_ids,
            weights,
            places,
            out,
            self._ids.start,
            self._ids.stop,
            top_k,
            width,
            CHOICES=next_power_of_2(top_k),
            DIMS=ADDED_DIMS,
        )

    def _multiply(self, x: Tensor, sorted_rows: SortedRows, tile: Tile) -> Tensor:
        launch = self._kernels.launch
        gated = self._gate_up.multiply(launch, x, tile, sorted_rows)
        return self._down.multiply(launch, gated, tile, sorted_rows._replace(sources=None))
