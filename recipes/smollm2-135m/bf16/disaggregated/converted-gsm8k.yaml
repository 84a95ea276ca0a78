version: 1
name: smollm2-converted
description: Unlike pages on the two sides. Its replies must equal aggregated/gsm8k.yaml's.
model: HuggingFaceTB/SmolLM2-135M-Instruct

prefill:
  page_size: 16
  kv_layout: nhd
decode:
  page_size: 64
  kv_layout: vectorized_5d
gateway:
  local_prefill: never

evaluation:
  task: gsm8k
  data: ${GSM8K:-}  # A local file. Without one, the hub's.
  chat: true
  examples: 100
  max_tokens: 128
