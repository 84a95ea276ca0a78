"""A pre-norm layer: a mixer, which looks at earlier tokens, and an MLP."""

from typing import Protocol

from torch import Tensor

from pdmesh.kernels.base import DenseLayer
from pdmesh.models.attention import GroupedAttention
from pdmesh.models.delta import DeltaNet
from pdmesh.models.latent import LatentAttention
from pdmesh.models.mlp import Mlp, Moe
from pdmesh.models.parts import Parts
from pdmesh.models.passes import Pass
from pdmesh.models.spec import AttentionSpec, LatentSpec, LayerSpec, MoeSpec


class Mixer(Protocol):
    def fill(self, x: Tensor, step: Pass) -> list[Tensor]:
        """Brings the cache up to date, and returns what `mix` needs, by row."""

    def mix(self, carried: list[Tensor], step: Pass, residual: Tensor | None) -> Tensor:
        """This rank's part of the output. It may be asked for only some of the rows."""


def _mixer(parts: Parts, layer: LayerSpec) -> Mixer:
    where = layer.prefix, parts.spec.cache_slots(layer)
    if isinstance(layer.mixer, AttentionSpec):
        return GroupedAttention(parts, layer.mixer, *where)
    if isinstance(layer.mixer, LatentSpec):
        return LatentAttention(parts, layer.mixer, *where)
    return DeltaNet(parts, layer.mixer, *where)


class Layer:
    """A batch may be empty, on a replica that only lends its experts to the others."""

    def __init__(self, parts: Parts, spec: LayerSpec, fills_only: bool = False) -> None:
        self._parallel = parts.parallel
        self._mixer_norm = parts.norm(f"{spec.prefix}.input_layernorm", parts.hidden)
        self._mixer = _mixer(parts, spec)
        if not fills_only:
            name, mlp = f"{spec.prefix}.mlp", spec.mlp
            self._mlp_norm = parts.norm(f"{spec.prefix}.{spec.mlp_norm}", parts.hidden)
            self._mlp = Moe(parts, mlp, name) if isinstance(mlp, MoeSpec) else Mlp(parts, mlp, name)
        parts.weights.unmap()

    def as_dense(self) -> DenseLayer | None:
        mixer, mlp = self._mixer, self._mlp
        if (
            self._parallel.size == 1
            and isinstance(mixer, GroupedAttention)
            and isinstance(mlp, Mlp)
        ):
            return mixer.as_dense(self._mixer_norm, self._mlp_norm, mlp.gate_and_up, mlp.down)
        return None

    def fill(self, x: Tensor, step: Pass) -> list[Tensor]:
        """Caches x, [row, hidden], and returns what `finish` needs, by row."""
        return [x, *self._mixer.fill(self._mixer_norm(x), step)] if step.spans else [x]

    def finish(self, carried: list[Tensor], step: Pass) -> Tensor:
        x, *rest = carried
        if step.spans:
            x = self._parallel.sum(self._mixer.mix(rest, step, None if self._parallel.rank else x))
        return self._mlp(self._mlp_norm(x), x, step)
