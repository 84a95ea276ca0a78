"""How a setting's name is spelled as a flag, as a variable, and by vLLM and SGLang."""

VARIABLE_PREFIX = "PDMESH_"

WEAK_ALIASES = {
    "disaggregation_enable_kv_checksum": "kv_checksum",
    "mamba_radix_cache_strategy": "mamba_scheduler_strategy",
    "tp": "tensor_parallel_size",
    "dp": "data_parallel_size",
    "ep": "expert_parallel_size",
    "max_model_len": "context_length",
    "max_num_seqs": "max_running_requests",
    "max_num_batched_tokens": "chunked_prefill_size",
    "gpu_memory_utilization": "mem_fraction_static",
    "block_size": "page_size",
    "enable_prefix_caching": "prefix_cache",
    "async_scheduling": "overlap_scheduling",
    "hf_overrides": "json_model_override_args",
    "mamba_ssm_cache_dtype": "mamba_ssm_dtype",
    "master_addr": "dist_init_addr",
    "master_port": "dist_init_port",
    "nccl_init_addr": "dist_init_addr",
    "ssl_certfile": "tls_cert",
    "ssl_keyfile": "tls_key",
}
"""A stored srt-slurm recipe may have one of these beside another spelling, which then wins."""
ALIASES = WEAK_ALIASES | {
    "model_path": "model",
    "disaggregation_transfer_backend": "transport",
    "disaggregation_ib_device": "rdma_devices",
    "tp_size": "tensor_parallel_size",
    "dp_size": "data_parallel_size",
    "ep_size": "expert_parallel_size",
    "disaggregation_decode_extra_slots": "decode_extra_slots",
    "watchdog_timeout": "watchdog_timeout_s",
}
"""SGLang's and vLLM's names for settings, where they differ from pdmesh's."""

SHORT_FLAGS = {
    "-h": "--help",
    "-tp": "--tp",
    "-dp": "--dp",
    "-ep": "--enable-expert-parallel",
    "-pp": "--pipeline-parallel-size",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-q": "--quantization",
}
"""vLLM has these."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def is_flag(word: str) -> bool:
    return word.startswith("-") and word.lstrip("-")[:1].isalpha()


def usual_flag(word: str) -> str:
    """Respells a flag that is short, or has underscores as vLLM allows. Any `=VALUE` is kept."""
    name, equals, value = word.partition("=")
    return SHORT_FLAGS.get(name, name.replace("_", "-")) + equals + value


def variable(name: str) -> str:
    return VARIABLE_PREFIX + name.upper()


def spellings(name: str) -> list[str]:
    """Returns a setting's name, followed by its aliases."""
    return [name, *(alias for alias, target in ALIASES.items() if target == name)]


def canonical(key: str) -> str:
    """Returns the name for which a key stands, if the key has dashes or is an alias."""
    name = key.replace("-", "_")
    return ALIASES.get(name, name)


def canonical_value(key: str, value: str) -> str:
    """Returns a value as its setting takes it. Under SGLang's name, all GPUs share a list of NICs.

    `key` is a flag, a variable or a dotted path, as it was written.
    """
    is_sglangs = key.lower().replace("-", "_").endswith("disaggregation_ib_device")
    return value.replace(",", "+") if is_sglangs and not value.startswith("{") else value
