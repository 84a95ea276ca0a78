"""Describes a model that transformers builds. It loads neither torch nor transformers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from pdmesh.kv.geometry import CacheGroup
from pdmesh.kv.memo import PicklesSnapshot
from pdmesh.layers.specs import CacheSlot

SHARED_ARCHITECTURES = frozenset(
    {
        "LlamaForCausalLM",
        "MistralForCausalLM",
        "Qwen2ForCausalLM",
        "Qwen3ForCausalLM",
        "Qwen3MoeForCausalLM",
        "GraniteMoeForCausalLM",
    }
)
"""The architectures for which transformers and pdmesh's own families cache the same values."""


@dataclass(frozen=True)
class TransformersSpec(PicklesSnapshot):
    model: str
    """The name that errors give the model."""
    config: Mapping[str, Any]
    """config.json, with any overrides."""
    kv_form: str
    vocab_size: int
    context_length: int
    caches: tuple[CacheGroup, ...]
    """One layer's cache for each call of attention, in the order of the calls.

    A layer's index wouldn't do, since some layers call attention twice.
    """
    backbone: str
    """The name of the module that turns tokens into the last hidden states."""
    unused_modules: tuple[str, ...]
    """The names of the parts that text never reaches, such as a vision tower."""
    kernel_layers: tuple[str, ...]
    """The names of the modules whose weights go to pdmesh's kernels."""
    num_kernel_weights: int
    num_other_weights: int

    @property
    def experts(self) -> None:
        """Any experts are the model's own business, since ranks can't share them."""

    @property
    def mtp_layers(self) -> tuple[()]:
        return ()

    @property
    def has_recurrent_state(self) -> bool:
        """This back end serves only models whose whole cache is keys and values."""
        return False

    @cached_property
    def _calls_by_cache(self) -> dict[CacheGroup, list[int]]:
        """Full attention comes first and then windows, as in pdmesh's own families."""
        calls: dict[CacheGroup, list[int]] = {}
        for call, cache in enumerate(self.caches):
            calls.setdefault(cache, []).append(call)
        return dict(sorted(calls.items(), key=lambda item: item[0].window))

    @property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        groups = self._calls_by_cache.items()
        return tuple(replace(cache, num_layers=len(calls)) for cache, calls in groups)

    @property
    def cache_slots(self) -> list[CacheSlot]:
        """Where each call's cache is."""
        slots: dict[int, CacheSlot] = {}
        for group, calls in enumerate(self._calls_by_cache.values()):
            slots |= {call: CacheSlot(group, layer) for layer, call in enumerate(calls)}
        return [slots[call] for call in range(len(self.caches))]
