"""What vLLM's options and variables in an srt-slurm recipe mean in pdmesh.

A pattern must match a whole name, without its `no_` and with any alias resolved. An option that no
table names is passed on to vLLM, so the tables must name every option of `vllm serve` that vLLM's
engine doesn't take, other than those in srt_gateway.py.
"""

# These settings take a plain number or one of these names. vLLM gets any other value, such as 32k.
NUMBER = r"[0-9]+|\$\{.*\}"
FLOAT_TYPE = r"auto|float32|bfloat16|float16"
SETTING_VALUES = {
    "context_length": NUMBER,
    "chunked_prefill_size": NUMBER,
    "dtype": FLOAT_TYPE,
    "kv_cache_dtype": f"{FLOAT_TYPE}|fp8_e4m3",
}
DTYPES = {"half": "float16", "float": "float32", "fp8": "fp8_e4m3"}

TRANSPORTS = {
    "nixl": "nixl",
    "NixlConnector": "nixl",
    "mooncake": "mooncake",
    "MooncakeConnector": "mooncake",
}
"""These connectors only move KV from prefill to decode, so the mesh does all that they did."""

HTTP_SERVER = "it tunes vLLM's HTTP server, which the gateway replaces"
LAUNCHER = "a worker starts its own ranks, and the launcher sets addresses"
IRRELEVANT_OPTIONS = {
    r"host|port|uds|grpc|grpc_port|api_server_count|root_path|h11_.*|sse_keep_alive_interval": (
        HTTP_SERVER
    ),
    r"(disable_)?uvicorn_.*|disable_access_log_for_endpoints|disable_fastapi_docs": HTTP_SERVER,
    r"enable_(offline_docs|request_id_headers|tokenizer_info_endpoint|scale_out)": HTTP_SERVER,
    r"enable_(server_load_tracking|prompt_tokens_details|per_request_metrics)": HTTP_SERVER,
    r"enable_flash_late_interaction|tokens_only|fingerprint_(mode|value)": HTTP_SERVER,
    r"trust_request_.*|max_log_len|enable_log_(outputs|deltas)|log_error_stack": HTTP_SERVER,
    r"headless|nnodes|node_rank|dist_init_(addr|port)|distributed_executor_backend": LAUNCHER,
    r"data_parallel_(address|rpc_port|rank|start_rank|size_local|backend|.*_lb)": LAUNCHER,
    r"data_parallel_supervisor_port|dp_supervisor_.*|device|device_ids": LAUNCHER,
    r"skip_tokenizer_init|tokenizer_mode|renderer_num_workers": "only the gateway tokenizes",
    r"enable_auto_tool_choice": "tool calls are always on",
    r"kv_events_config": "workers always tell the gateway what they have cached",
    r"disaggregation_mode|is_(prefill|decode)_worker": "the section says the role",
    r"dyn_.*|namespace|endpoint(_types)?|migration_limit": "it is Dynamo's",
    r"(request|event)_plane|store_kv|discovery_backend|durable_kv_events": "it is Dynamo's",
    r"use_vllm_tokenizer|enable_local_indexer|dump_config_to|enable_multimodal": "it is Dynamo's",
    r"disable_log_requests|disable_frontend_multiprocessing|swap_space": "vLLM has removed it",
    r"num_scheduler_steps|multi_step_stream_outputs|use_v2_block_manager": "vLLM has removed it",
    r"max_seq_len_to_capture|num_lookahead_slots|preemption_mode|task": "vLLM has removed it",
    r"scheduler_delay_factor|disable_async_output_proc|enable_reasoning": "vLLM has removed it",
    r"guided_decoding_.*|tokenizer_pool_.*|disable_mm_preprocessor_cache": "vLLM has removed it",
    r"max_(num|long)_partial_prefills|enable_multimodal_encoder_data_parallel": (
        "vLLM has removed it"
    ),
}

GATEWAY = "it is for vLLM's HTTP server, and the gateway runs without it"
UNSUPPORTED_OPTIONS = {
    r"api_key": "the gateway is open without it; set gateway.api_key",
    r"(ssl|tls)_.*|enable_ssl_refresh": "the gateway has no TLS without it; set gateway.tls_cert",
    r"chat_template_.*|default_chat_template_kwargs|response_role": GATEWAY,
    r"allow_credentials|allowed_(origins|methods|headers)|middleware|lora_modules": GATEWAY,
    r"tool_(server|parser_plugin|strict_level)|exclude_tools_when_tool_choice_none": GATEWAY,
    r"return_tokens_as_token_ids|enable_force_include_usage|cohere_.*|anthropic_.*": GATEWAY,
    r"reasoning_parser_plugin|(override_)?generation_config": GATEWAY,
    r"tokenizer|(tokenizer|code)_revision|hf_config_path": (
        "the gateway and the workers read the model's own files; give a folder as the model"
    ),
    r"hf_token": "a command line is no place for it; export HF_TOKEN",
    r"config": "write that file's options in the recipe",
    r"rope_(scaling|theta)": "vLLM has removed it; give it in hf-overrides",
    r"cuda_graph_sizes": "vLLM has removed it; give cudagraph-capture-sizes",
    r"speculative_model|num_speculative_tokens": "vLLM has removed it; give speculative-config",
    r"calculate_kv_scales": "vLLM has removed it, and runs without it",
}

IRRELEVANT_VARIABLES = {
    r"DYN_.*|(NATS|ETCD)_.*": "another program reads it",
    r"VLLM_(NIXL|MOONCAKE|MORIIO)_.*": "the mesh replaces the connector that reads it",
    r"VLLM_(SERVER_DEV_MODE|HTTP_TIMEOUT_KEEP_ALIVE)": HTTP_SERVER,
}
UNSUPPORTED_VARIABLES = {"VLLM_API_KEY": UNSUPPORTED_OPTIONS["api_key"]}
HOLD_TIMEOUT_VARIABLE = r"VLLM_(NIXL|MOONCAKE)_ABORT_REQUEST_TIMEOUT"
