"""A pre-norm decoder layer: a mixer, which looks at earlier tokens, and an MLP.

A layer runs in two halves. `update_cache` must see every row. `finish` may be given fewer, since
the last layer's output matters only for the rows that need logits.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from pdmesh.kernels.fusion import FusedLayer, FusedMixer
from pdmesh.layers.attention import GroupedAttention
from pdmesh.layers.delta_net import DeltaNet
from pdmesh.layers.forward_batch import ForwardBatch
from pdmesh.layers.latent_attention import LatentAttention
from pdmesh.layers.mlp import Mlp
from pdmesh.layers.moe import Moe
from pdmesh.layers.specs import AttentionSpec, CacheSlot, LatentSpec, LayerSpec, MoeSpec
from pdmesh.layers.weight_loader import WeightLoader


class Mixer(Protocol):
    def describe(self) -> FusedMixer: ...

    def update_cache(self, x: Tensor, batch: ForwardBatch) -> list[Tensor]:
        """Brings the cache up to date, and returns the activations for `mix`, each by row."""

    def mix(
        self, activations: list[Tensor], batch: ForwardBatch, residual: Tensor | None
    ) -> Tensor:
        """Returns this rank's partial sum of the output, for all of the rows or for some."""


def _load_mixer(loader: WeightLoader, spec: LayerSpec, slots: Sequence[CacheSlot]) -> Mixer:
    if isinstance(spec.mixer, AttentionSpec):
        return GroupedAttention(loader, spec.mixer, spec.prefix, slots)
    if isinstance(spec.mixer, LatentSpec):
        return LatentAttention(loader, spec.mixer, spec.prefix, slots)
    return DeltaNet(loader, spec.mixer, spec.prefix, slots)


def _load_mlp(loader: WeightLoader, spec: LayerSpec) -> Mlp | Moe:
    name = f"{spec.prefix}.{spec.mlp_name}"
    if isinstance(spec.mlp, MoeSpec):
        return Moe(loader, spec.mlp, name)
    return Mlp(loader, spec.mlp, name)


class DecoderLayer:
    """A batch may be empty, on a replica that only runs its experts for the other replicas."""

    def __init__(
        self,
        loader: WeightLoader,
        spec: LayerSpec,
        slots: Sequence[CacheSlot],
        cache_only: bool = False,
    ) -> None:
        """With `cache_only` the MLP isn't loaded, and only `update_cache` may be called."""
        self._parallel = loader.parallel
        self._mixer_norm = loader.norm(f"{spec.prefix}.input_layernorm", loader.hidden_size)
        self._mixer = _load_mixer(loader, spec, slots)
        if not cache_only:
            self._mlp_norm = loader.norm(f"{spec.prefix}.{spec.mlp_norm}", loader.hidden_size)
            self._mlp = _load_mlp(loader, spec)
        loader.tensors.unmap()

    def describe(self) -> FusedLayer:
        """Describes the layer for `Kernels.stack`. It must be whole on this rank."""
        mixer = self._mixer.describe()
        return FusedLayer(self._mixer_norm, mixer, self._mlp_norm, self._mlp.describe())

    def update_cache(self, x: Tensor, batch: ForwardBatch) -> list[Tensor]:
        """Caches x, [row, hidden], and returns the activations for `finish`, each by row."""
        if not batch.spans:
            return [x]
        return [x, *self._mixer.update_cache(self._mixer_norm(x), batch)]

    def finish(self, activations: list[Tensor], batch: ForwardBatch) -> Tensor:
        x, *mixer_activations = activations
        if batch.spans:
            residual = x if self._parallel.rank == 0 else None  # The sum must include it once.
            x = self._parallel.sum(self._mixer.mix(mixer_activations, batch, residual))
        return self._mlp(self._mlp_norm(x), x, batch)
