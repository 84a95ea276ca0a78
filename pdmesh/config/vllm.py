"""Which of a worker's settings vLLM has under a flag of its own, and which it lacks."""

FLAGS = {
    "model": "--model",
    "served_model_name": "--served-model-name",
    "json_model_override_args": "--hf-overrides",
    "dtype": "--dtype",
    "kv_cache_dtype": "--kv-cache-dtype",
    "mamba_ssm_dtype": "--mamba-ssm-cache-dtype",
    "page_size": "--block-size",
    "context_length": "--max-model-len",
    "mem_fraction_static": "--gpu-memory-utilization",
    "tensor_parallel_size": "--tensor-parallel-size",
    "data_parallel_size": "--data-parallel-size",
    "prefix_cache": "--enable-prefix-caching",
    "chunked_prefill_size": "--max-num-batched-tokens",
    "max_running_requests": "--max-num-seqs",
    "overlap_scheduling": "--async-scheduling",
}
"""Each of these settings gives its value, as it is, to one flag of vLLM's."""

SETTINGS_OF_SHORT_FLAGS = {"-tp": "tensor_parallel_size", "-dp": "data_parallel_size"}

READ_BY_THE_MESH = (
    "model",
    "served_model_name",
    "json_model_override_args",
    "tensor_parallel_size",
    "data_parallel_size",
)
"""Launchers or gateways need these too, so `engine_args` may not hide them in vLLM's flags."""

_OWN_KERNELS = "vLLM chooses its own kernels; see its --attention-backend"
_OWN_STATES = "vLLM sizes and caches recurrent states itself"
_OWN_SCHEDULER = "vLLM's scheduler has no such limit"
_OWN_PROFILER = "vLLM has its own profiler; see its --profiler-config"

UNUSED = {
    "attention_backend": _OWN_KERNELS,
    "prefill_attention_backend": _OWN_KERNELS,
    "decode_attention_backend": _OWN_KERNELS,
    "kv_layout": "vLLM's attention back end chooses the layout",
    "borrow_cores": "only pdmesh's own kernels borrow cores",
    "max_mamba_cache_size": _OWN_STATES,
    "mamba_full_memory_ratio": _OWN_STATES,
    "mamba_scheduler_strategy": _OWN_STATES,
    "mamba_track_interval": _OWN_STATES,
    "decode_extra_slots": _OWN_SCHEDULER,
    "target_gap_ms": "vLLM doesn't pace prompts; see chunked_prefill_size",
    "profile_steps": _OWN_PROFILER,
    "profile_dir": _OWN_PROFILER,
    "profiler": _OWN_PROFILER,
}
"""The settings that have no effect on a vLLM worker, each with the reason."""
