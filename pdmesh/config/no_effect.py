"""Which of one process's settings are accepted and can have no effect on it, and why.

This covers what the settings alone decide. A worker itself warns about what depends on its model or
its machine, such as a `mamba_` setting for a model with no recurrent state.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from pdmesh.config import vllm
from pdmesh.config.settings import (
    DecodeSettings,
    GatewaySettings,
    PrefillSettings,
    Settings,
    WorkerSettings,
)
from pdmesh.config.values import split_endpoint

S = TypeVar("S", bound=Settings)

ASKS_FOR_NOTHING = (None, False, "none", "auto")
"""A setting with one of these values is never reported, since nobody expects an effect of it."""

UNUSED_BY_PREFILL = {
    "heartbeat_s": "a prefill worker pings no other worker",
    "heartbeat_timeout_s": "a prefill worker pings no other worker",
    "decode_attention_backend": "a prefill worker runs no decode steps",
    "speculative_algorithm": "only decode workers draft tokens",
    "speculative_num_steps": "only decode workers draft tokens",
    "speculative_num_draft_tokens": "only decode workers draft tokens",
}
UNUSED_BY_FAKE_TRANSPORT = (
    "heartbeat_s",
    "heartbeat_timeout_s",
    "transport_ports",
    "kv_conversion",
    "kv_checksum",
    "max_pending_handoffs",
    "short_prompt_tokens",
    "target_gap_ms",
    "hold_first_token",
    "handshake_timeout_s",
    "handoff_timeout_s",
    "transfer_timeout_s",
)


@dataclass(frozen=True)
class NoEffect:
    setting: str
    reason: str
    remedy: str = "remove it"
    is_for_other_roles: bool = False
    """The setting has its effect on another role or engine, and on this one it never has any."""


def find(settings: Settings) -> list[NoEffect]:
    """Returns the settings that were given and have no effect, each with its first reason."""
    found: dict[str, NoEffect] = {}
    for candidate in _candidates(settings):
        if is_asked_for(settings, candidate.setting):
            found.setdefault(candidate.setting, candidate)
    return list(found.values())


def is_asked_for(settings: Settings, name: str) -> bool:
    given = settings.model_dump(include={name}, exclude_unset=True)
    return name in given and not any(
        type(given[name]) is type(value) and given[name] == value for value in ASKS_FOR_NOTHING
    )


def without_other_roles_settings(settings: S) -> S:
    """Returns the settings as if those that only other roles or engines use were not given."""
    names = {unused.setting for unused in find(settings) if unused.is_for_other_roles}
    return type(settings).model_validate(settings.model_dump(exclude_unset=True, exclude=names))


def _candidates(settings: Settings) -> Iterator[NoEffect]:
    """Yields the settings that would have no effect, whether or not they were given."""
    if not settings.cluster_tls_cert:
        yield NoEffect("cluster_tls_name", "the mesh uses no TLS", "set cluster_tls_cert too")
    if isinstance(settings, GatewaySettings) and settings.role_balancing == "off":
        for name in ("target_ttft_ms", "target_itl_ms", "balancing_window_s"):
            yield NoEffect(name, "no roles are balanced", "set role_balancing to auto")
    if isinstance(settings, WorkerSettings):
        yield from _of_other_engines(settings)
    if isinstance(settings, PrefillSettings):
        for name, reason in UNUSED_BY_PREFILL.items():
            yield NoEffect(name, reason, "set it on decode", is_for_other_roles=True)
    if isinstance(settings, WorkerSettings):
        yield from _of_workers(settings)
    if isinstance(settings, DecodeSettings):
        yield from _of_decode(settings)


def _of_other_engines(settings: WorkerSettings) -> Iterator[NoEffect]:
    if settings.engine == "vllm":
        for name, reason in vllm.UNUSED.items():
            yield NoEffect(name, reason, is_for_other_roles=True)
    else:
        reason = "pdmesh's own engine takes no flags"
        for name in ("engine_args", "allow_untested_engine"):
            yield NoEffect(name, reason, "set engine to vllm", is_for_other_roles=True)


def _of_workers(settings: WorkerSettings) -> Iterator[NoEffect]:
    if not settings.profile_steps:
        for name in ("profiler", "profile_dir"):
            yield NoEffect(name, "no steps are profiled", "set profile_steps too")
    # A recipe has no `dist_init_addr`, and its launcher may yet spread a worker's GPUs over nodes.
    if settings.num_nodes == 1 and (settings.device == "cpu" or settings.dist_init_addr):
        for name in ("dist_init_addr", "dist_init_port", "join_timeout_s"):
            yield NoEffect(name, "the worker is on one node", "set nnodes too")
    if settings.dist_init_addr and split_endpoint(settings.dist_init_addr)[1]:
        yield NoEffect("dist_init_port", "dist_init_addr has a port")
    if settings.data_parallel_size == 1:
        yield NoEffect("enable_dp_attention", "there is one replica", "raise data_parallel_size")
    if settings.device.startswith("cuda"):
        yield NoEffect("host_ranks", "a rank on a GPU has that GPU's memory to itself")
    if settings.max_mamba_cache_size:
        yield NoEffect("mamba_full_memory_ratio", "max_mamba_cache_size sizes the state pool")
    if settings.slots_per_request == 1 or not settings.prefix_cache:
        reason = "states are checkpointed only with prefix_cache and extra_buffer"
        yield NoEffect("mamba_track_interval", reason)


def _of_decode(settings: DecodeSettings) -> Iterator[NoEffect]:
    if settings.transport == "fake":
        reason = "a worker with the fake transport has no prefill workers and computes no prompts"
        for name in UNUSED_BY_FAKE_TRANSPORT:
            yield NoEffect(name, reason)
        if settings.kv_staging == "never":  # `always` is an error.
            yield NoEffect("kv_staging", reason)
    if settings.device == "cpu":
        yield NoEffect("cuda_graphs", "the device is the CPU")
    limit = settings.max_draft_tokens
    if (settings.speculative_num_steps or 0) > limit:
        yield NoEffect("speculative_num_steps", "speculative_num_draft_tokens is stricter")
    if (settings.speculative_num_draft_tokens or 0) > limit + 1:
        yield NoEffect("speculative_num_draft_tokens", "speculative_num_steps is stricter")
