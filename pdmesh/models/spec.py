"""Describes a model as a list of layers, which is all that other packages know of a family.

It loads no torch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from pdmesh.kv.geometry import CacheGroup, GroupKind
from pdmesh.kv.memo import PicklesSnapshot
from pdmesh.layers.specs import (
    CacheSlot,
    DeltaSpec,
    LayerSpec,
    MixerSpec,
    MlpSpec,
    MoeSpec,
)
from pdmesh.models.config import DecoderConfig


@dataclass(frozen=True)
class MtpLayerSpec:
    """One layer of a multi-token-prediction head, with the names of the tensors around it."""

    layer: LayerSpec
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str


class _GroupedLayers(NamedTuple):
    group: CacheGroup
    layers: list[LayerSpec]

    def sort_key(self) -> tuple[bool, bool, int]:
        group = self.group
        return group.is_draft, group.kind is GroupKind.STATE, group.window


@dataclass(frozen=True)
class ModelSpec(PicklesSnapshot):
    config: DecoderConfig
    layers: tuple[LayerSpec, ...]
    mtp_layers: tuple[MtpLayerSpec, ...] = ()
    """The layers of the MTP head, if the checkpoint has one."""
    mtp_reads_normed: bool = True
    """Whether the MTP head reads hidden states after the model's last norm, or before it."""
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    norm_offset: float = 0.0
    """This is added to a norm's stored weight."""
    scale_block: tuple[int, int] = (128, 128)
    """The numbers of outputs and of inputs that share a scale in an FP8 checkpoint."""

    @classmethod
    def of(
        cls,
        config: DecoderConfig,
        layers: Sequence[tuple[MixerSpec, MlpSpec | MoeSpec]],
        **features: Any,
    ) -> Self:
        """Makes a spec from each layer's mixer and MLP, and any further fields."""
        if all(isinstance(mixer, DeltaSpec) for mixer, _ in layers):
            raise ValueError("none of its layers has attention")
        named = tuple(
            LayerSpec(f"model.layers.{index}", mixer, mlp)
            for index, (mixer, mlp) in enumerate(layers)
        )
        return cls(config, named, **features)

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def kv_form(self) -> str:
        """The fingerprint's `kv_form`, which is empty for pdmesh's own families."""
        return ""

    @property
    def hidden_size(self) -> int:
        return self.config.hidden_size

    @property
    def norm_epsilon(self) -> float:
        return self.config.rms_norm_eps

    @property
    def all_layers(self) -> tuple[LayerSpec, ...]:
        """The layers, followed by any MTP head's."""
        return (*self.layers, *(each.layer for each in self.mtp_layers))

    @property
    def experts(self) -> MoeSpec | None:
        """The first mixture of experts among the layers."""
        return next((layer.mlp for layer in self.layers if isinstance(layer.mlp, MoeSpec)), None)

    @property
    def context_length(self) -> int:
        rope = self.config.rope_parameters
        if rope.rope_type != "yarn":
            return self.config.max_position_embeddings
        stretched = int(rope.factor * rope.original_max_position_embeddings)
        return max(self.config.max_position_embeddings, stretched)

    @property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        """Full attention comes first, then windows, then states, and last the MTP head's cache."""
        return tuple(grouped.group for grouped in self._grouped_layers)

    @property
    def has_recurrent_state(self) -> bool:
        return any(group.kind is GroupKind.STATE for group in self.cache_groups)

    def cache_slots(self, layer: LayerSpec) -> list[CacheSlot]:
        """Returns where each of the layer's caches is."""
        return [
            CacheSlot(index, grouped.layers.index(layer))
            for index, grouped in enumerate(self._grouped_layers)
            if layer in grouped.layers
        ]

    @cached_property
    def _grouped_layers(self) -> list[_GroupedLayers]:
        # A mixer's caches stay in separate groups even if they are alike, as those of Q and K are.
        layers_by_cache: dict[tuple[CacheGroup, int], list[LayerSpec]] = {}
        for layer_index, layer in enumerate(self.all_layers):
            is_mtp_head = layer_index >= len(self.layers)
            for cache_index, cache in enumerate(layer.mixer.caches):
                key = replace(cache, is_draft=is_mtp_head), cache_index
                layers_by_cache.setdefault(key, []).append(layer)
        groups = [
            _GroupedLayers(replace(cache, num_layers=len(layers)), layers)
            for (cache, _), layers in layers_by_cache.items()
        ]
        return sorted(groups, key=_GroupedLayers.sort_key)
