version: 1
name: smollm2-aggregated
description: One worker runs both prefill and decode. It is the baseline for disaggregated/converted-gsm8k.yaml.
model: HuggingFaceTB/SmolLM2-135M-Instruct

aggregated:
  count: 1

evaluation:
  task: gsm8k
  data: ${GSM8K:-}  # GSM8K names a local file. Without it, the data comes from the hub.
  chat: true
  examples: 100
  max_tokens: 128
