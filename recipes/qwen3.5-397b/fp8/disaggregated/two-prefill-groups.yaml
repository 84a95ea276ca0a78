version: 1
name: qwen3.5-two-prefill-groups
description: Two heterogeneous prefill workers serve one decode worker. Only `long` takes long prompts.
model: Qwen/Qwen3.5-397B-A17B-FP8

# A quarter of the weights is 93 GiB, so each GPU must be an H200 (141 GB) or larger. On H100s
# (80 GB), give each worker 8 ranks.
resources:
  nodes: 3
  gpus_per_node: 4

workers:
  tensor_parallel_size: 4
  kv_cache_dtype: fp8_e4m3
  context_length: 32768
  max_running_requests: 128
prefill:
  - name: short
    data_parallel_size: 4
    expert_parallel_size: 4
    enable_dp_attention: true
    context_length: 4096
  - name: long
    page_size: 64
decode:
  count: 1
gateway:
  reasoning_parser: qwen3

benchmark:
  input_len: 1024
  output_len: 512
  concurrency: 1x16x128

overrides:
  mooncake:
    workers: {transport: mooncake}
  nixl:
    workers: {transport: nixl}
