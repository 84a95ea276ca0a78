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

DERIVED_FLAGS = {
    "cuda_graphs": ("--enforce-eager",),
    "expert_parallel_size": ("--enable-expert-parallel",),
    "max_total_tokens": ("--num-gpu-blocks-override", "--kv-cache-memory-bytes"),
    "model_impl": ("--model-impl",),
    "speculative_algorithm": (
        "--speculative-config",
        "--spec-method",
        "--spec-model",
        "--spec-tokens",
    ),
}
"""Each of these settings decides what these flags would, in other terms."""

LONG_FLAGS = {
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-pp": "--pipeline-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-sc": "--speculative-config",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-dpn": "--data-parallel-rank",
    "-dpr": "--data-parallel-start-rank",
    "-dpl": "--data-parallel-size-local",
    "-dpb": "--data-parallel-backend",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpe": "--data-parallel-external-lb",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "--device-memory-utilization": "--gpu-memory-utilization",
}
"""vLLM's other spellings of the flags in this module's tables."""

UNSUPPORTED_PARALLELISM = {
    "--pipeline-parallel-size": "pipeline parallelism",
    "--decode-context-parallel-size": "context parallelism",
    "--prefill-context-parallel-size": "context parallelism",
}
"""A handoff can't describe KV that is split in these ways, so each of these sizes must be 1."""

MULTI_NODE_FLAGS: dict[str, tuple[str, ...]] = {
    "--nnodes": ("1",),
    "--node-rank": ("0",),
    "--distributed-executor-backend": ("mp", "uni"),
    "--data-parallel-backend": ("mp",),
    "--data-parallel-rank": (),
    "--data-parallel-start-rank": (),
    "--data-parallel-size-local": (),
    "--data-parallel-hybrid-lb": (),
    "--data-parallel-external-lb": (),
    "--data-parallel-multi-port-external-lb": (),
}
"""With any value but those listed, a flag takes ranks out of the worker's own child processes."""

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
    "target_gap_ms": "vLLM paces prompts by --long-prefill-token-threshold, in engine_args",
    "profile_steps": _OWN_PROFILER,
    "profile_dir": _OWN_PROFILER,
    "profiler": _OWN_PROFILER,
}
"""The settings that have no effect on a vLLM worker, each with the reason."""
