"""A mixture of experts on csrc/experts.h."""

from collections.abc import Mapping
from types import ModuleType

import torch
from torch import Tensor

from pdmesh.kernels.cpu.arguments import Fields, Struct, address, checked
from pdmesh.kernels.cpu.linear import NativeLinear, weights_of
from pdmesh.kernels.experts import GatedMlp, Routing

NO_MLP = (None, None)


def mlp_fields(mlp: GatedMlp, hidden: int) -> Fields:
    """Returns the fields of a `GatedMlp` struct."""
    num_units = mlp.down_proj.depth if isinstance(mlp.down_proj, NativeLinear) else 0
    down = weights_of(mlp.down_proj, hidden, num_units)
    return weights_of(mlp.gate_up_proj, num_units, hidden), down


class NativeRouter:
    def __init__(self, module: ModuleType, gate: NativeLinear, routing: Routing) -> None:
        group_size, num_left = divmod(gate.columns, routing.num_groups)
        if num_left or not 0 < routing.top_k <= group_size * routing.top_groups <= gate.columns:
            raise ValueError(f"{gate.columns} experts can't have {routing}")
        self._module = module
        self._top_k = routing.top_k
        self.hidden = gate.depth
        bias = None if routing.bias is None else checked(routing.bias, gate.columns)
        self.struct = Struct(
            (gate.weights, bias, routing.top_k, routing.normalise),
            (routing.num_groups, routing.top_groups, float(routing.scale)),
        )

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        rows = len(x)
        expert_ids = torch.empty((rows, self._top_k), dtype=torch.int64)
        weights = torch.empty((rows, self._top_k))
        self._module.route(
            self.struct.address,
            address(x, rows, self.hidden),
            expert_ids.data_ptr(),
            weights.data_ptr(),
            rows,
        )
        return expert_ids, weights


class NativeExperts:
    def __init__(self, module: ModuleType, by_id: Mapping[int, GatedMlp], hidden: int) -> None:
        self._module = module
        self.hidden = hidden
        ids = range(max(by_id, default=-1) + 1)
        mlps = [mlp_fields(by_id[id_], hidden) if id_ in by_id else NO_MLP for id_ in ids]
        self.struct = Struct(Struct(*mlps), len(mlps), hidden)

    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        rows, top_k = expert_ids.shape
        expert_ids = expert_ids.long().contiguous()
        weights = weights.contiguous()
        out = torch.empty_like(x)
        self._module.run_experts(
            self.struct.address,
            address(x, rows, self.hidden),
            expert_ids.data_ptr(),
            address(weights, rows, top_k),
            out.data_ptr(),
            rows,
            top_k,
        )
        return out
