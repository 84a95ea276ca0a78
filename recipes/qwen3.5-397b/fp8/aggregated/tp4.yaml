version: 1
name: qwen3.5-aggregated-tp4
description: Four GPUs run both prefill and decode, with and without the checkpoint's MTP head.
model: Qwen/Qwen3.5-397B-A17B-FP8

# A quarter of the weights is 93 GiB, so each GPU must be an H200 (141 GB) or larger. On H100s
# (80 GB), give each worker 8 ranks.
resources:
  nodes: 1
  gpus_per_node: 4

aggregated:
  tensor_parallel_size: 4
  kv_cache_dtype: fp8_e4m3
  context_length: 32768
  max_running_requests: 128
gateway:
  reasoning_parser: qwen3

benchmark:
  input_len: 1024
  output_len: 512
  concurrency: 1x16x128

overrides:
  plain: {}
  nextn:
    aggregated:
      speculative_algorithm: nextn
