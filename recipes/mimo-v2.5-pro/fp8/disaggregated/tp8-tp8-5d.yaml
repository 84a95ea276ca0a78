version: 1
name: mimo-v2.5-pro-tp8-tp8-5d
description: Full and sliding-window attention both use the vectorized layout.
model: XiaomiMiMo/MiMo-V2.5-Pro

resources:
  nodes: 2
  gpus_per_node: 8

workers:
  tensor_parallel_size: 8
  kv_layout: vectorized_5d
  page_size: 64
  context_length: 32768
  max_running_requests: 128
prefill:
  count: 1
decode:
  count: 1

benchmark:
  input_len: 4096
  output_len: 512
  concurrency: 1x16x128
