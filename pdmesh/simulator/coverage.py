"""Says what the simulation does with each setting, so that none is ignored in silence.

A setting that is in none of these tables gets a warning whenever a recipe changes it.
"""

from collections.abc import Iterator

from pydantic import JsonValue

from pdmesh.config.settings import WorkerSettings
from pdmesh.config.topics import Topic, topic_of
from pdmesh.errors import StartupError
from pdmesh.recipes.recipe import Recipe

MEASURED = (
    "model",
    "model_revision",
    "json_model_override_args",
    "model_impl",
    "device",
    "dtype",
    "weight_dtype",
    "activation_dtype",
    "attention_backend",
    "prefill_attention_backend",
    "decode_attention_backend",
    "tensor_parallel_size",
    "expert_parallel_size",
    "num_threads",
    "page_size",
    "kv_layout",
    "kv_cache_dtype",
    "mamba_ssm_dtype",
    "transport",
    "kv_staging",
    "kv_checksum",
    "staging_buffer_mb",
    "rdma_devices",
)
"""These change what a step or a transfer costs, so they must be as they were in calibration."""

SIMULATED = {
    "balancing_window_s",
    "borrow_cores",
    "chunked_prefill_size",
    "context_length",
    "cpus",
    "decode_extra_slots",
    "hold_first_token",
    "host_ranks",
    "local_prefill",
    "mamba_full_memory_ratio",
    "mamba_scheduler_strategy",
    "mamba_track_interval",
    "max_mamba_cache_size",
    "max_pending_handoffs",
    "max_queued_requests",
    "max_running_requests",
    "max_total_tokens",
    "mem_fraction_static",
    "overlap_scheduling",
    "prefix_cache",
    "queue_timeout_s",
    "resume_timeout_s",
    "role_balancing",
    "routing_policy",
    "short_prompt_tokens",
    "target_gap_ms",
    "target_itl_ms",
    "target_ttft_ms",
}
"""These may differ from one simulation to the next, with the same costs."""

TIMELESS_TOPICS = (Topic.NETWORK, Topic.SECURITY, Topic.FAILURES, Topic.LOGS)
TIMELESS = {
    "chat_template",
    "expect_decode",
    "expect_prefill",
    "kv_conversion",
    "rdma_gid_index",
    "reasoning_parser",
    "sampling_defaults",
    "served_model_name",
    "tool_call_parser",
    "transport_ports",
}
"""These, and those topics, don't change the timing of a benchmark in which nothing fails."""

REFUSED = {
    "engine": "the simulation runs pdmesh's own scheduler",
    "speculative_algorithm": "the gain depends on the text, and simulated requests have none",
    "data_parallel_size": "a simulated worker has one replica; raise the group's count instead",
    "models": "simulate each model's workers in a recipe of their own",
}


def measured_settings(worker: WorkerSettings) -> dict[str, JsonValue]:
    values: dict[str, JsonValue] = {name: getattr(worker, name) for name in MEASURED}
    return values | {"device": worker.device.partition(":")[0]}


def check_refusals(recipe: Recipe) -> None:
    for path, name, _ in _changed_settings(recipe):
        if reason := REFUSED.get(name):
            raise StartupError(f"{path} can't be simulated: {reason}")
    if any(group.settings.transport == "fake" for group in recipe.groups):
        raise StartupError("transport fake can't be simulated; use benchmark.phase=decode instead")


def left_out(recipe: Recipe) -> list[str]:
    """Names the parts of the recipe that could change a real run, and not a simulated one."""
    known = {*MEASURED, *SIMULATED, *TIMELESS}
    paths = [
        path
        for path, name, topic in _changed_settings(recipe)
        if name not in known and topic not in TIMELESS_TOPICS
    ]
    sections = {
        "environment": recipe.environment or any(group.environment for group in recipe.groups),
        "evaluation": recipe.evaluation,
        "profiling": recipe.profiling,
    }
    return [*dict.fromkeys(paths), *(name for name, section in sections.items() if section)]


def _changed_settings(recipe: Recipe) -> Iterator[tuple[str, str, Topic | None]]:
    """Yields the path, the name and the topic of each setting that is not at its default."""
    for process, settings in recipe.processes.items():
        for name in sorted(settings.model_fields_set):
            field = type(settings).model_fields[name]
            if getattr(settings, name) != field.default:
                path = f"{process}.{name}"
                yield recipe.origins.get(path, path), name, topic_of(field)
