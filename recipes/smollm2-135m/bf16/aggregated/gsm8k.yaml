version: 1
name: smollm2-aggregated
description: One worker that does both jobs. The baseline for disaggregated/converted-gsm8k.yaml.
model: HuggingFaceTB/SmolLM2-135M-Instruct

aggregated:
  count: 1

evaluation:
  task: gsm8k
  data: ${GSM8K:-}  # A local file. Without one, the hub's.
  chat: true
  examples: 100
  max_tokens: 128
