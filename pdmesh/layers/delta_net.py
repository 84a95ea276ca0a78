"""A gated delta net, for one rank's heads."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pdmesh.kernels.base import DeltaGates, Norm, Recurrence
from pdmesh.kernels.fusion import DeltaMixer
from pdmesh.layers.forward_batch import ForwardBatch
from pdmesh.layers.specs import CacheSlot, DeltaSpec
from pdmesh.layers.weight_loader import OutputShard, WeightLoader, head_elements

L2_NORM_EPSILON = 1e-6


class DeltaNet:
    def __init__(
        self, loader: WeightLoader, spec: DeltaSpec, prefix: str, slots: Sequence[CacheSlot]
    ) -> None:
        name = f"{prefix}.linear_attn"
        tensors = loader.tensors
        value_heads = loader.parallel.heads(spec.num_value_heads)
        self._kernels = loader.kernels
        self._slots = slots

        # in_proj_qkv and the convolution each have Q's channels, then K's, then V's.
        num_channels = sum(num_heads * dim for num_heads, dim in spec.qkv_shapes)
        kernel_size = spec.conv_kernel_size
        conv_weight = tensors.get(f"{name}.conv1d.weight", num_channels, 1, kernel_size)[:, 0].T
        self._conv_weights = []
        shards = []
        first_channel = 0
        for num_heads, dim in spec.qkv_shapes:
            channels = head_elements(loader.parallel.heads(num_heads), dim, first_channel)
            shards.append(OutputShard(f"{name}.in_proj_qkv", num_channels, channels))
            own_weight = conv_weight[:, channels].view(kernel_size, -1, dim)
            self._conv_weights.append(loader.keep(own_weight))
            first_channel += num_heads * dim

        num_values = spec.num_value_heads * spec.value_dim
        own_values = head_elements(value_heads, spec.value_dim)
        shards += [
            OutputShard(f"{name}.in_proj_z", num_values, own_values),
            OutputShard(f"{name}.in_proj_b", spec.num_value_heads, value_heads),
            OutputShard(f"{name}.in_proj_a", spec.num_value_heads, value_heads),
        ]
        self._in_proj = loader.column_parallel(shards, loader.hidden_size)
        self._in_widths = [len(shard.outputs) for shard in shards]
        self._out_proj = loader.row_parallel(f"{name}.out_proj", num_values, own_values)
        self._norm = loader.norm(f"{name}.norm", spec.value_dim, offset=0.0)

        a_log = tensors.get(f"{name}.A_log", spec.num_value_heads)
        dt_bias = tensors.get(f"{name}.dt_bias", spec.num_value_heads)
        self._decay_rates = loader.keep(-a_log[value_heads].double().exp(), torch.float32)
        self._dt_bias = loader.keep(dt_bias[value_heads], torch.float32)
        # RMS norms with these weights give K a length of 1, and Q one of 1 / sqrt(key_dim).
        q_weight = loader.keep(torch.full([spec.key_dim], spec.key_dim**-1))
        k_weight = loader.keep(torch.full([spec.key_dim], spec.key_dim**-0.5))
        self._q_norm = Norm(loader.kernels, q_weight, L2_NORM_EPSILON / spec.key_dim)
        self._k_norm = Norm(loader.kernels, k_weight, L2_NORM_EPSILON / spec.key_dim)

    def describe(self) -> DeltaMixer:
        return DeltaMixer(
            in_proj=self._in_proj,
            out_proj=self._out_proj,
            conv_weights=self._conv_weights,
            qk_norms=(self._q_norm, self._k_norm),
            output_norm=self._norm,
            slots=self._slots,
            decay_rates=self._decay_rates,
            dt_bias=self._dt_bias,
        )

    def update_cache(self, x: Tensor, batch: ForwardBatch) -> list[Tensor]:
        """Advances the states, and returns the recurrence's output and its gate."""
        kernels = self._kernels
        *qkv, z, b, a = self._in_proj(x).split_with_sizes(self._in_widths, 1)
        gates = DeltaGates(a.float() + self._dt_bias, self._decay_rates, kernels.sigmoid(b.float()))
        *conv_states, ssm_state = map(batch.cache, self._slots)

        def advance(recurrence: Recurrence) -> Tensor:
            q, k, v = (
                recurrence.convolve(state, inputs.view(-1, *weight.shape[1:]), weight)
                for state, inputs, weight in zip(conv_states, qkv, self._conv_weights, strict=True)
            )
            return recurrence.delta(ssm_state, (self._q_norm(q), self._k_norm(k), v), gates)

        return [batch.run_recurrence(advance), z]

    def mix(
        self, activations: list[Tensor], batch: ForwardBatch, residual: Tensor | None
    ) -> Tensor:
        out, z = activations
        gated = self._kernels.sigmoid_gate(self._norm(out).flatten(1) * z, z)
        return self._out_proj(gated, residual)
