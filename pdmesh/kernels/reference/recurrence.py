"""A gated delta net in plain torch, in its chunked form, which is matrix products."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pdmesh.kernels.base import DeltaGates
from pdmesh.kv.memory import LayerCache
from pdmesh.kv.spans import NO_PAGE, Segment

CHUNK_ROWS = 64

Advance = Callable[[slice, Tensor], tuple[Tensor, Tensor]]
"""Takes rows and the state before them, and gives their output and the state after them."""


class ChunkedRecurrence:
    def __init__(self, segments: Sequence[Segment]) -> None:
        self._segments = segments

    def _run(self, cache: LayerCache, like: Tensor, advance: Advance) -> Tensor:
        """Advances each segment chunk by chunk. The output has the shape and type of `like`."""
        # The states are viewed as [slot, head, tap or key dim, dim].
        slots = torch.unflatten(cache.keys.flatten(1, 3).flatten(2), 2, (-1, like.shape[2]))
        out = like.new_zeros(like.shape)
        for first_row, rows, source, target in self._segments:
            state = torch.zeros_like(slots[0]) if source == NO_PAGE else slots[source]
            for start in range(first_row, first_row + rows, CHUNK_ROWS):
                chunk = slice(start, min(start + CHUNK_ROWS, first_row + rows))
                out[chunk], state = advance(chunk, state)
            if target != NO_PAGE:
                slots[target] = state
        return out

    def convolve(self, state: LayerCache, x: Tensor, weight: Tensor) -> Tensor:
        def advance(rows: slice, before: Tensor) -> tuple[Tensor, Tensor]:
            inputs = torch.cat([before.transpose(0, 1).to(x.dtype), x[rows]])
            sums = (inputs.unfold(0, len(weight), 1) * weight.permute(1, 2, 0)).sum(3)
            return functional.silu(sums), inputs[len(sums) :].transpose(0, 1)

        return self._run(state, x, advance)

    def delta(self, state: LayerCache, qkv: Sequence[Tensor], gates: DeltaGates) -> Tensor:
        values = qkv[2]
        heads = values.shape[1]
        wide = torch.promote_types(values.dtype, torch.float32)
        log_decays = (gates.rates * functional.softplus(gates.steps)).to(wide)

        def by_head(x: Tensor) -> Tensor:
            """Returns [head, row, dim], with Q's and K's heads repeated to match V's."""
            return x.to(wide).repeat_interleave(heads // x.shape[1], 1).transpose(0, 1)

        def advance(rows: slice, before: Tensor) -> tuple[Tensor, Tensor]:
            q, k, v = (by_head(x[rows]) for x in qkv)
            before = before.to(wide)  # [head, key dim, value dim]
            strengths = gates.strengths[rows].T[:, :, None].to(wide)  # [head, row, 1]
            token_log_decays = log_decays[rows].T[:, :, None]  # [head, row, 1]
            since_start = token_log_decays.cumsum(1).exp()
            # between[head, i, j] is the decay from token j to token i. It is summed afresh,
            # because a difference of two cumulative sums would lose digits.
            repeated = token_log_decays.expand(-1, -1, q.shape[1])
            between = repeated.tril(-1).cumsum(1).exp().tril()
            # Each token's correction depends on those before it in the chunk.
            errors = strengths * (v - since_start * (k @ before))
            coupling = strengths * between * (k @ k.mT)
            corrections = torch.linalg.solve_triangular(
                coupling, errors, upper=False, unitriangular=True
            )
            out = since_start * (q @ before) + (between * (q @ k.mT)) @ corrections
            after = since_start[:, -1:] * before + (k.mT * between[:, -1:]) @ corrections
            return out.transpose(0, 1), after

        return self._run(state, values, advance)
