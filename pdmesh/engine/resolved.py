"""The values that the built-in engine chose for the settings that were left to it."""

from pdmesh.config.settings import DecodeSettings, WorkerSettings
from pdmesh.engine.core import EngineCore
from pdmesh.engine.sizing.pools import Sizes
from pdmesh.kernels.base import Kernels
from pdmesh.kv.geometry import Geometry
from pdmesh.models.select import AnySpec
from pdmesh.models.spec import ModelSpec


def resolved_settings(
    settings: WorkerSettings,
    spec: AnySpec,
    kernels: Kernels,
    geometry: Geometry,
    sizes: Sizes,
    core: EngineCore,
) -> dict[str, object]:
    """Each value is one that its setting takes, and that would make the worker run as it does."""
    limits = sizes.limits
    # With DP attention a setting is the worker's total, and a limit is one replica's share.
    num_shares = settings.data_parallel_size if settings.enable_dp_attention else 1
    backend = kernels.name.partition("-")[0]
    values: dict[str, object] = {
        "model_impl": "native" if isinstance(spec, ModelSpec) else "transformers",
        "device": str(kernels.device),
        "attention_backend": backend,
        "chunked_prefill_size": limits.chunk_tokens * num_shares,
        "max_total_tokens": sizes.kv_tokens * num_shares,
    }
    for name in ("prefill_attention_backend", "decode_attention_backend"):
        if getattr(settings, name) == "auto":
            values[name] = backend
    if geometry.state_pool is not None:
        num_slots = limits.pool_pages[geometry.state_pool] - limits.extra_slots
        has_checkpoints = limits.slots_per_request > 1
        values |= {
            "max_mamba_cache_size": num_slots * num_shares,
            "mamba_scheduler_strategy": "extra_buffer" if has_checkpoints else "no_buffer",
            "mamba_track_interval": limits.track_interval,
        }
    for described, group in zip(spec.cache_groups, geometry.groups, strict=True):
        if described.dtype and group.dtype:  # The model gives a type only to a recurrent state.
            values["mamba_ssm_dtype"] = group.dtype.value
    if isinstance(settings, DecodeSettings):
        values["decode_extra_slots"] = limits.extra_slots * num_shares
        values["overlap_scheduling"] = core.overlap_scheduling
    if core.speculator:
        values["speculative_num_steps"] = limits.max_draft_tokens
        values["speculative_num_draft_tokens"] = limits.max_draft_tokens + 1
    return values
