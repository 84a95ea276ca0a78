version: 1
name: smollm2-converted
description: The two sides differ in page size and layout. The replies must equal aggregated/gsm8k.yaml's.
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
  data: ${GSM8K:-}  # GSM8K names a local file. Without it, the data comes from the hub.
  chat: true
  examples: 100
  max_tokens: 128
