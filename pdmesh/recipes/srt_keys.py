"""What the keys of an srt-slurm recipe mean in pdmesh. A pattern must match a whole key."""

# These SGLang options are pdmesh's settings under the same name, or under an alias.
SAME_OPTIONS = {
    "served_model_name",
    "tensor_parallel_size",
    "data_parallel_size",
    "expert_parallel_size",
    "enable_dp_attention",
    "page_size",
    "context_length",
    "max_total_tokens",
    "max_running_requests",
    "max_queued_requests",
    "mem_fraction_static",
    "max_mamba_cache_size",
    "mamba_full_memory_ratio",
    "mamba_scheduler_strategy",
    "mamba_track_interval",
    "mamba_ssm_dtype",
    "json_model_override_args",
    "watchdog_timeout_s",
    "log_level",
    "transport",
    "rdma_devices",
    "kv_checksum",
    "decode_extra_slots",
    "speculative_num_steps",
    "speculative_num_draft_tokens",
}
DTYPES = {"bf16": "bfloat16", "half": "float16", "float": "float32"}

KERNELS = "it chooses or tunes one of SGLang's kernels"
IRRELEVANT_OPTIONS = {
    r".*_backend|deepep_.*|.*cuda_graph.*|enable_symm_mem|enable_nccl_nvls": KERNELS,
    r".*_fusion|.*_overlap(_schedule)?|enable_torch_compile|disable_chunked_prefix_cache": KERNELS,
    r"enable_dp_lm_head|moe_dense_tp_size": "these layers are split within each replica",
    r"ep_dispatch_algorithm|eplb_algorithm": "experts stay where they were loaded",
    r"quantization": "the checkpoint says how it is quantised",
    r"trust_remote_code": "no code in a checkpoint is run",
    r"enable_multimodal": "only the text model is loaded",
    r"skip_tokenizer_init|tokenizer_worker_num": "only the gateway tokenizes",
    r"disaggregation_mode": "the section says the role",
    r"disaggregation_bootstrap_port|host|port|dist_init_addr": "the launcher sets addresses",
    r"nnodes|node_rank": "the launcher places the ranks",
    r"load_balance_method|prefill_round_robin_balance": "the gateway chooses the replica",
    r"max_prefill_tokens": "chunked_prefill_size bounds a step",
    r"num_reserved_decode_tokens|swa_full_tokens_ratio": "pools are shared out by need",
    r".*_(log|recv|polling)_interval|enable_metrics": "it concerns SGLang's own loops and reports",
    r"model_loader_extra_config|weight_loader_.*": "it tunes SGLang's loader",
}

IRRELEVANT_VARIABLES = {
    r".*MNNVL.*": "a worker's GPUs on several nodes don't use NVLink here",
    r"(SGLANG|SGL|FLASHINFER|DYN)_.*|TORCH_DISTRIBUTED_DEFAULT_TIMEOUT": "another program reads it",
}
# Each of these variables becomes a setting, which may depend on the role.
VARIABLE_SETTINGS: dict[str, dict[str, str]] = {
    "SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": {
        "prefill": "hold_timeout_s",
        "decode": "handshake_timeout_s",
    },
    "SGLANG_DISAGGREGATION_WAITING_TIMEOUT": {"decode": "handoff_timeout_s"},
    "SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL": {"decode": "heartbeat_s"},
    "SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE": {"decode": "heartbeat_timeout_s"},
    "SGLANG_DISAGG_STAGING_BUFFER": {"prefill": "kv_staging", "decode": "kv_staging"},
    "SGLANG_DISAGG_STAGING_BUFFER_SIZE_MB": {"prefill": "staging_buffer_mb"},
    "SGLANG_DISAGG_STAGING_POOL_SIZE_MB": {"decode": "staging_buffer_mb"},
}
SGLANG_HEARTBEAT_S = 5.0

# These keys outside `backend` only move to another dotted path.
MOVED_KEYS = {
    "name": "name",
    "description": "description",
    "model.container": "container",
    "resources.gpus_per_node": "resources.gpus_per_node",
    "slurm.partition": "resources.partition",
    "slurm.account": "resources.account",
    "slurm.time_limit": "resources.time_limit",
}
IRRELEVANT_KEYS = {
    r"model\.precision": "the checkpoint says how it is quantised",
    r"resources\.gpu_type|identity\..*": "it only describes the run",
    r"dynamo\..*|frontend\..*|infra\..*": "pdmesh has its own gateway",
    r"setup_script|health_check\..*": "it prepares or awaits srt-slurm's own workers",
    r"backend\.kv_events_config(\..*)?": "workers always tell the gateway what they have cached",
    r"backend\.(allow_prefill_decode_colocation.*|dp_launch_mode|set_.*visible_devices)": (
        "the launcher places the workers"
    ),
    r"benchmark\.(custom_tokenizer|use_chat_template)": "prompts are random token ids",
    r"benchmark\.num_warmup_mult": "one request warms up each point",
}
POLICIES = {"cache_aware": "cache_aware", "kv": "cache_aware", "power_of_two": "least_load"}
POLICIES |= {"round_robin": "round_robin", "round-robin": "round_robin"}

BENCHMARK_KEYS = {
    "isl": "input_len",
    "osl": "output_len",
    "concurrencies": "concurrency",
    "req_rate": "rate",
    "num_prompts_mult": "requests_per_client",
    "random_range_ratio": "length_ratio",
    "ttft_threshold_ms": "ttft_limit_ms",
    "itl_threshold_ms": "gap_limit_ms",
    "trace_file": "trace",
}
TASKS = {"gsm8k": "gsm8k", "gsm8k-bench": "gsm8k", "gpqa": "gpqa", "longbenchv2": "longbench_v2"}
EVALUATION_KEYS = {"num_examples": "examples", "num_shots": "shots", "num_threads": "concurrency"}
EVALUATION_KEYS |= {key: key for key in ("max_tokens", "repeat", "temperature", "top_p", "top_k")}
