"""A gated delta net, for one rank's heads."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pdmesh.kernels.base import Gates, Recurrence
from pdmesh.models.parts import Outputs, Parts, elements
from pdmesh.models.passes import Pass
from pdmesh.models.spec import DeltaSpec

LENGTH_EPSILON = 1e-6


class DeltaNet:
    def __init__(
        self, parts: Parts, spec: DeltaSpec, layer: str, slots: Sequence[tuple[int, int]]
    ) -> None:
        name, weights = f"{layer}.linear_attn", parts.weights
        heads, channels = parts.parallel.heads(spec.value_heads), sum(n * d for n, d in spec.blocks)
        self._spec = spec
        self._kernels = parts.kernels
        self._slots = slots

        taps = weights.get(f"{name}.conv1d.weight", channels, 1, spec.taps)[:, 0].T
        outputs, offset = [], 0
        self._taps = []
        for count, dim in spec.blocks:
            own = elements(parts.parallel.heads(count), dim, offset)
            outputs.append(Outputs(f"{name}.in_proj_qkv", channels, own))
            self._taps.append(parts.keep(taps[:, own].view(spec.taps, -1, dim)))
            offset += count * dim
        values = spec.value_heads * spec.value_dim, elements(heads, spec.value_dim)
        outputs.append(Outputs(f"{name}.in_proj_z", *values))
        outputs += [Outputs(f"{name}.in_proj_{x}", spec.value_heads, heads) for x in "ba"]
        self._inputs = parts.outputs(outputs, parts.hidden)
        self._widths = [len(part.wanted) for part in outputs]
        self._output = parts.inputs(f"{name}.out_proj", *values)
        self._norm = parts.norm(f"{name}.norm", spec.value_dim, offset=0.0)

        log_rates, bias = (
            weights.get(f"{name}.{x}", spec.value_heads) for x in ("A_log", "dt_bias")
        )
        self._rates = parts.keep(-log_rates[heads].double().exp(), torch.float32)
        self._step_bias = parts.keep(bias[heads], torch.float32)
        # As RMS norms, these make K of unit length, and Q of that over the root of its size.
        self._lengths = [
            parts.keep(torch.full([spec.key_dim], spec.key_dim**p)) for p in (-1, -0.5)
        ]

    def fill(self, x: Tensor, step: Pass) -> list[Tensor]:
        kernels, epsilon = self._kernels, LENGTH_EPSILON / self._spec.key_dim
        *blocks, z, b, a = self._inputs(x).split_with_sizes(self._widths, 1)
        gates = Gates(a.float() + self._step_bias, self._rates, kernels.sigmoid(b.float()))
        *histories, state = map(step.cache, self._slots)

        def advance(recurrence: Recurrence) -> Tensor:
            q, k, v = (
                recurrence.convolve(history, block.view(-1, *taps.shape[1:]), taps)
                for history, block, taps in zip(histories, blocks, self._taps, strict=True)
            )
            q, k = (
                kernels.rms_norm(*pair, epsilon) for pair in zip((q, k), self._lengths, strict=True)
            )
            return recurrence.delta(state, (q, k, v), gates)

        return [step.recur(advance), z]

    def mix(self, carried: list[Tensor], step: Pass, residual: Tensor | None) -> Tensor:
        out, z = carried
        return self._output(self._norm(out).flatten(1) * z * self._kernels.sigmoid(z), residual)
